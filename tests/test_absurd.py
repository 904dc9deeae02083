"""An absurd argument is refused by name, before it can take the machine's memory or time."""

import functools
import itertools

import gymnasium as gym
import pytest

import vecenv
import vecenv.envpool
from vecenv.cli import main

HUGE = 10**12
CART_POLE = functools.partial(gym.make, "CartPole-v1")
vector = functools.partial(vecenv.AsyncVectorEnv, [CART_POLE] * 2)
make_vec = functools.partial(vecenv.make_vec, "CartPole-v1")
hosted = functools.partial(make_vec, vectorization_mode="vector_entry_point")
envpool = functools.partial(vecenv.envpool.make_gymnasium, "CartPole-v1")
tune, check = (functools.partial(tool, CART_POLE) for tool in (vecenv.tune, vecenv.check))


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        *((each, "num_envs", HUGE) for each in (make_vec, hosted, envpool, tune)),
        *((each, "threads", HUGE) for each in (vector, make_vec, envpool)),
        (make_vec, "num_envs", 2**31 - 1),
        (vecenv.AsyncVectorEnv, "env_fns", itertools.repeat(CART_POLE)),
        (vecenv.Pool, "env_fns", itertools.repeat(CART_POLE, HUGE)),
        (functools.partial(vecenv.Pool, [CART_POLE]), "ordered", "false"),
        (vector, "affinity", range(HUGE)),
        (vector, "devices", itertools.count()),
        (vector, "devices", [HUGE]),
        (vector, "fast", "false"),
        (envpool, "legacy_api", "false"),
        (vector, "record_dir", "a\0b"),
        (tune, "seconds", 10**400),
        (tune, "policy_seconds", 1e12),
        (check, "steps", HUGE),
    ],
    ids=lambda each: each if isinstance(each, str) and each.isidentifier() else "",
)
def test_in_construction(function, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        function(**{name: value})


@pytest.mark.parametrize(
    ("task", "name"),
    [("Pong-v5", "stack_num"), ("Pong-v5", "img_height"), ("Hopper-v4", "frame_stack")],
)
def test_in_a_tasks_options(task, name):
    with pytest.raises(ValueError, match=name):
        vecenv.envpool.make_gymnasium(task, context="fork", **{name: HUGE})


def test_in_a_call_which_then_changes_nothing(front):
    with front([CART_POLE] * 2, step_timeout=10**400) as envs:
        for seeds in (itertools.count(), range(HUGE)):
            with pytest.raises(ValueError, match="seeds"):
                envs.reset(seed=seeds)
        pool = isinstance(envs, vecenv.Pool)
        begin, wait = (envs.async_reset, envs.recv) if pool else (envs.reset_async, envs.reset_wait)
        begin(seed=0)
        for method, timeout in itertools.product((wait, envs.close), ("1", float("nan"))):
            with pytest.raises(ValueError, match="timeout"):
                method(timeout=timeout)
        assert wait(timeout=10**400)[0][0].tolist() == CART_POLE().reset(seed=0)[0].tolist()


def test_in_a_step():
    with vecenv.Pool([CART_POLE] * 2, num_workers=0) as pool:
        pool.async_reset(seed=0)
        pool.recv()
        for actions in (range(HUGE), itertools.repeat(0)):
            with pytest.raises(ValueError, match="actions for 2 envs"):
                pool.send(actions, [0, 1])
        with pytest.raises(ValueError, match="env_id 2 is out of range"):
            pool.send([0, 0], range(HUGE))


def test_in_an_evaluation():
    with vector(num_workers=0) as envs, pytest.raises(ValueError, match="episodes"):
        vecenv.evaluate(envs, print, episodes=HUGE)


@pytest.mark.parametrize(
    "words",
    [
        *(f"bench --{name}" for name in ("num-envs", "batch-size", "rounds", "policy-seconds")),
        *(f"tune CartPole-v1 --{name}" for name in ("num-envs", "seconds")),
        *(f"check CartPole-v1 --{name}" for name in ("steps", "timeout")),
    ],
)
def test_on_the_command_line(words, capsys):
    with pytest.raises(SystemExit) as caught:
        raise SystemExit(main([*words.split(), str(HUGE)]))
    assert caught.value.code == 2
    assert words.split("--")[1] in capsys.readouterr().err.splitlines()[-1]
