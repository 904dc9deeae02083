"""`ParallelVectorEnv`, against a plain loop over each env."""

import json
import warnings
from functools import partial
from importlib import import_module

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector.utils import create_empty_array, iterate
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests.pettingzoo.envs import Loop, Party
from tests.support.compare import assert_same
from tests.support.faults import POISON
from tests.support.lockstep import quick
from vecenv.cli import main
from vecenv.pettingzoo import ParallelVectorEnv
from vecenv.slices.foreign import info_row

MODES = ("NextStep", "SameStep", "Disabled")


def assert_row(envs, found, env, expected, active):
    observations, *columns, info = found
    their_observations, *their_columns, their_infos, ending = expected
    for agent in envs.possible_agents:
        space = envs.single_observation_space[agent]
        row = list(iterate(envs.observation_space[agent], observations[agent]))[env]
        (zero,) = iterate(gym.vector.utils.batch_space(space, 1), create_empty_array(space, 1))
        np.testing.assert_equal(row, their_observations.get(agent, zero))
        for column, theirs in zip(columns, their_columns, strict=False):
            assert column[agent][env] == theirs.get(agent, 0)
        assert info[f"_{agent}"][env] == (agent in their_observations)
        assert info_row(info[agent], env, envs.num_envs) == their_infos.get(agent, {})
        assert envs.active[agent][env] == (agent in active)
    assert (ending is not None) == ("final_obs" in info and info["_final_obs"][env])
    if ending:
        np.testing.assert_equal(info["final_obs"][env], ending[0])
        assert info_row(info["final_info"], env, envs.num_envs) == ending[1]


def assert_equals_loops(env_fns, mode, steps, **options):
    loops, episodes = [Loop(env_fn(), mode) for env_fn in env_fns], 0
    with ParallelVectorEnv(env_fns, mode, **options) as envs:
        found = envs.reset(seed=3)
        for env, loop in enumerate(loops):
            assert_row(envs, found, env, loop.reset(3 + env), loop.env.agents)
        envs.action_space.seed(0)
        for _ in range(steps):
            actions = envs.action_space.sample()
            found = envs.step(actions)
            for env, loop in enumerate(loops):
                expected = loop.step({agent: batch[env] for agent, batch in actions.items()})
                assert_row(envs, found, env, expected, loop.env.agents)
                episodes += expected[5] is not None or not loop.env.agents
            ended = ~np.any([*envs.active.values()], 0)
            if mode == "Disabled" and ended.any():
                found = envs.reset(options={"reset_mask": ended})
                for env in np.flatnonzero(ended):
                    assert_row(envs, found, env, loops[env].reset(), loops[env].env.agents)
        assert_same(envs.state(), np.stack([loop.env.state() for loop in loops]))
    for loop in loops:
        loop.env.close()
    assert episodes


def parallel_env(module, **arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return import_module(module).parallel_env(**arguments)


@pytest.mark.parametrize(
    ("module", "mode"),
    [
        ("mpe2.simple_spread_v4", "NextStep"),
        ("mpe2.simple_speaker_listener_v4", "Disabled"),
        ("pettingzoo.sisl.pursuit_v6", "SameStep"),
        ("pettingzoo.butterfly.cooperative_pong_v6", "NextStep"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*without specifying any render mode")  # Pong's own.
def test_real_envs_equal_a_plain_loop(module, mode):
    env_fns = [partial(parallel_env, module, max_cycles=5)] * 3
    assert_equals_loops(env_fns, mode, 12, **quick(2))


stays = st.tuples(st.integers(0, 3), st.integers(1, 4)).map(lambda s: (s[0], s[0] + s[1]))
parties = st.tuples(st.tuples(st.just(0), st.integers(1, 5)), stays, stays)


@settings(max_examples=30)
@given(st.lists(parties, min_size=1, max_size=3), st.sampled_from(MODES))
def test_agents_may_come_and_go(each, mode):
    assert_equals_loops([partial(Party, stays) for stays in each], mode, 9, num_workers=0)


def test_only_an_agent_that_is_active_nowhere_may_be_left_out():
    with ParallelVectorEnv([Party] * 2, num_workers=0) as envs:
        envs.reset()
        actions = {"guest_0": [1, 2], "guest_2": np.zeros((2, 1))}
        with pytest.raises(ValueError, match="no agent 'host'"):
            envs.step({**actions, "host": [0, 0]})
        assert envs.step(actions)[1]["guest_0"].tolist() == [2, 3]
        with pytest.raises(ValueError, match="'guest_1' is active in env 0"):
            envs.step(actions)
        assert envs.get_attr("time") == (1, 1)


def test_calls_reach_the_pettingzoo_env():
    make = partial(parallel_env, "mpe2.simple_spread_v4")
    with ParallelVectorEnv([make] * 2, num_workers=0) as envs:
        envs.reset()
        envs.set_attr("max_cycles", [1, 2])
        assert envs.apply(lambda env: (env.num_agents, env.unwrapped.max_cycles)) == (
            (3, 1),
            (3, 2),
        )
        assert envs.step(envs.action_space.sample())[3]["agent_0"].tolist() == [True, False]
        assert envs.map(lambda env, k: env.possible_agents[k], [2, 0]) == ["agent_2", "agent_0"]


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_restart_truncates_the_agents_that_were_active(mode):
    env_fns = [partial(Party, alike=True)] * 2
    with ParallelVectorEnv(env_fns, mode, on_failure="restart", **quick(2)) as envs:
        envs.reset(seed=0)
        ones = dict.fromkeys(envs.possible_agents, (1, 1))
        last = [envs.step(ones) for _ in range(2)][-1][0]
        found = envs.step({**ones, "guest_1": (1, POISON["segfault"])})
        observations, *columns, info = found
        assert [[each[agent][1] for agent in ones] for each in columns] == [
            [0, 0, 0], [False] * 3, [False, True, True],
        ]  # fmt: skip
        assert info["restarted"].tolist() == [False, True]
        ending = (
            info["final_obs"][1] if mode == "SameStep" else {"guest_1": observations["guest_1"][1]}
        )
        assert_same(ending["guest_1"], last["guest_1"][1])
        if mode == "NextStep":
            assert not any(active[1] for active in envs.active.values())
            envs.step(ones)
        assert [active[1] for active in envs.active.values()] == [True, False, True]


@pytest.mark.parametrize(
    ("fault", "error"), [("raise", ArithmeticError), ("hang", vecenv.StepTimeout)]
)
def test_a_fault_is_reported_and_recorded(fault, error, capsys, monkeypatch):
    options = {"record_dir": "crashes", "step_timeout": 0.5 if fault == "hang" else None}
    with ParallelVectorEnv([partial(Party, alike=True)] * 2, **quick(1), **options) as envs:
        envs.reset(seed=0)
        assert envs.stats().resets.tolist() == [1, 1]
        with pytest.raises(error, match=r"env 1 (\(party_v0\)|in step)") as caught:
            envs.step({"guest_0": [0, POISON[fault]], "guest_2": [0, 0]})
    if fault == "raise":
        monkeypatch.setattr("vecenv.workers.registry.install", lambda registrations: None)
        assert main(["replay", caught.value.recording]) == 1
        assert "env 1 raised in step 1" in capsys.readouterr().out


def test_the_wrong_kind_of_env_is_told_what_to_use():
    spread = import_module("mpe2.simple_spread_v4")
    for front, env_fn, remedy in [
        (vecenv.AsyncVectorEnv, spread.parallel_env, "Use vecenv.pettingzoo.ParallelVectorEnv"),
        (vecenv.Pool, spread.env, "aec_to_parallel"),
        (ParallelVectorEnv, spread.env, "aec_to_parallel"),
        (ParallelVectorEnv, partial(gym.make, "CartPole-v1"), "use vecenv.AsyncVectorEnv"),
    ]:
        with pytest.raises(TypeError, match=remedy):
            front([env_fn], num_workers=0)


def test_check_and_bench_take_a_parallel_env(capsys):
    assert vecenv.check(Party, steps=12).ok
    options = ["--num-envs", "2", "--rounds", "1", "--seconds", "0.02", "--json"]
    assert main(["bench", "tests.pettingzoo.envs:Party", *options]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert list(results) == ["vecenv", "serial loop", "limit"]
    assert all(result["steps_per_second"] > 0 for result in results.values())
