"""`apply`, `set_autoreset_options` and `Pool.drain`."""

import numpy as np
import pytest

import vecenv
from tests.support.envs import echoes


def test_apply_runs_on_the_chosen_envs_in_their_order(front):
    def shift(env, by):
        env.index += by
        return env.index

    with front(echoes(4)) as envs:
        assert envs.apply(shift, 10, env_id=[3, 0]) == (13, 10)
        assert envs.apply(lambda env: env.index) == (10, 1, 2, 13)
        with pytest.raises(ZeroDivisionError, match="env 2"):
            envs.apply(lambda env: 1 / (env.index - 2))
        with pytest.raises(TypeError, match="function"):
            envs.apply("render")


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_only_automatic_resets_get_the_autoreset_options(front, mode):
    with front(echoes(3, 2), autoreset_mode=mode) as envs:
        options = {"level": 1}
        envs.set_autoreset_options(options)
        options["level"] = 9
        envs.set_autoreset_options([None, {"level": 2}], env_id=[2, 0])
        envs.reset(seed=0)
        for _ in range(3):
            envs.step([0, 0, 0])
        assert envs.get_attr("resets") == (
            [(0, None), (None, {"level": 2})],
            [(1, None), (None, {"level": 1})],
            [(2, None), (None, None)],
        )


def test_autoreset_options_outlast_a_restart(front):
    with front(echoes(2), on_failure="restart", autoreset_mode="SameStep") as envs:
        envs.reset(seed=0)
        envs.set_autoreset_options({"level": 3})
        envs.step([0, -1])
        assert [options for _, options in envs.get_attr("resets")[1]] == [{"level": 3}]


@pytest.mark.parametrize(
    ("mode", "options", "problem"),
    [
        ("Disabled", {}, "disabled"),
        ("NextStep", [{}], "each of 2"),
        ("NextStep", 3, "dict or None"),
        ("NextStep", {"reset_mask": None}, "env_id"),
    ],
)
def test_autoreset_options_that_could_not_apply_are_refused(mode, options, problem):
    with (
        vecenv.AsyncVectorEnv(echoes(2), autoreset_mode=mode, num_workers=0) as envs,
        pytest.raises((ValueError, TypeError), match=problem),
    ):
        envs.set_autoreset_options(options)


def test_a_hosted_vector_env_refuses_both():
    with vecenv.make_vec("CartPole-v1", 2, "vector_entry_point", num_workers=0) as envs:
        with pytest.raises(ValueError, match="as a whole"):
            envs.apply(print)
        with pytest.raises(ValueError, match="as a whole"):
            envs.set_autoreset_options({})


@pytest.mark.parametrize("ordered", [False, True])
def test_drain_returns_each_result_that_is_left_once(ordered):
    with vecenv.Pool(echoes(5), 2, ordered=ordered, num_workers=2, context="fork") as pool:
        pool.async_reset(seed=0)
        sent = pool.recv()[4]["env_id"].tolist()
        pool.send([7, 7], sent)
        held = pool.recv()[4]["env_id"].tolist()
        observations, rewards, *_, info = pool.drain()
        left = info["env_id"].tolist()
        assert sorted(left + held) == [0, 1, 2, 3, 4]
        assert observations[:, 0].tolist() == left
        assert rewards.tolist() == [7 * (env in sent) for env in left]
        assert left == ([4, 0, 1] if ordered else sorted(left))

        observations, *columns, info = pool.drain()
        assert observations.shape == (0, 4)
        assert [len(column) for column in (*columns, info["env_id"])] == [0] * 4
        pool.send(np.ones(5, int), range(5))
        assert pool.recv()[1].tolist() == [1, 1]
