"""Every command gets its own reply, whatever comes between two or breaks into one."""

import contextlib
import itertools
from functools import partial

import numpy as np
import pytest
from gymnasium.error import NoAsyncCallError, ResetNeeded
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.engine.test_state import Alarm, raising_at_line
from tests.support.envs import Echo
from tests.support.lockstep import quick

ALL = np.arange(4)


class Chatty(Echo):
    """For an action that is a multiple of 5, its info takes the side channel."""

    def step(self, action):
        *results, info = super().step(action)
        return *results, {**info, "word": f"said {action}"} if action % 5 == 0 else info


CHATTY = [partial(Chatty, env) for env in range(4)]


def assert_answers(result, actions):
    observations, rewards, _, _, info = result
    assert observations[:, 3].tolist() == rewards.tolist() == list(actions)
    said = [f"said {action}" if action % 5 == 0 else None for action in actions]
    assert list(info.get("word", [None] * 4)) == said


def test_a_step_of_all_envs_with_nothing_to_report_uses_neither_ring():
    with vecenv.AsyncVectorEnv(CHATTY, **quick(2)) as envs:
        envs.reset()
        envs.step(ALL + 1)
        channels = [link.channel for link in envs._engine._backend._backend._links]
        before = [bytes(channel.buffer[channel.commands_at :]) for channel in channels]
        for _ in range(300):
            assert_answers(envs.step(ALL + 1), ALL + 1)
        assert before == [bytes(channel.buffer[channel.commands_at :]) for channel in channels]


def test_steps_go_several_times_round_the_rings():
    with vecenv.AsyncVectorEnv(CHATTY, **quick(2)) as envs:
        envs.reset()
        for first in range(300):
            assert_answers(envs.step(ALL + first), ALL + first)


@pytest.mark.parametrize("workers", [0, 2])
def test_any_mixture_of_steps_and_other_work_gives_each_its_own_results(workers):
    kinds = st.sampled_from(["step", "step", "list", "timed", "call", "reset", "stats"])

    @settings(max_examples=30)
    @given(st.lists(st.tuples(kinds, st.integers(0, 9)), max_size=30))
    def run(plan):
        envs.reset()
        for kind, first in plan:
            if kind in ("step", "list", "timed"):
                envs.step_async((ALL + first).tolist() if kind == "list" else ALL + first)
                assert_answers(envs.step_wait(60 if kind == "timed" else None), ALL + first)
            elif kind == "call":
                assert envs.call("add", first) == tuple(ALL + first)
            elif kind == "reset":
                assert envs.reset()[0][:, 2].tolist() == [0] * 4
            else:
                envs.stats()

    with vecenv.AsyncVectorEnv(CHATTY, **quick(workers)) as envs:
        run()


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_at_any_line_of_a_step_with_something_to_say_loses_nothing(workers, stride):
    # In the caller's process, an exception may break into an env's own step, and so fail it.
    failures = () if workers else (ResetNeeded, Alarm, vecenv.VecEnvError)
    with vecenv.AsyncVectorEnv(CHATTY, **quick(workers)) as envs:
        for line in itertools.count(0, stride):
            envs.reset()
            assert_answers(envs.step(ALL + 1), ALL + 1)
            actions = ALL + 5 * line
            with contextlib.suppress(*failures), raising_at_line(line) as raised:
                envs.step(actions)
            if not raised:
                break
            with contextlib.suppress(NoAsyncCallError, *failures):
                assert_answers(envs.step_wait(), actions)
    assert line > 50
