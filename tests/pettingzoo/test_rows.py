"""The views with a row per agent, against SuperSuit's and against dicts by agent."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from tests.pettingzoo.envs import Party
from tests.pettingzoo.test_parallel import parallel_env
from tests.support.compare import assert_same
from tests.support.lockstep import quick
from vecenv.pettingzoo import AgentPool, AgentVectorEnv, ParallelVectorEnv

SPREAD = partial(parallel_env, "mpe2.simple_spread_v4", max_cycles=4)
PARTY = partial(Party, alike=True)


def view(env_fns, mode="NextStep"):
    return AgentVectorEnv(ParallelVectorEnv(env_fns, mode, num_workers=0))


def test_rows_equal_supersuits():
    import supersuit

    theirs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(SPREAD()), 2)
    with view([SPREAD] * 2, "SameStep") as envs:
        assert_same(envs.reset(seed=5)[0], theirs.reset(seed=5)[0])
        for step in range(1, 10):
            actions = envs.action_space.sample()
            (observations, rewards, *flags, info), expected = (
                envs.step(actions),
                theirs.step(actions),
            )
            assert_same((observations, rewards.astype(np.float32)), expected[:2])
            assert np.array_equal(flags, expected[2:4])
            if step % 4 == 0:
                last = [each["terminal_observation"] for each in expected[4]]
                assert_same(list(info["final_obs"]), last)
    theirs.close()


def test_gymnasiums_wrappers_count_each_agents_own_episode():
    with view([partial(Party, ((0, 2), (0, 4)), alike=True)] * 2) as raw:
        envs = gym.wrappers.vector.RecordEpisodeStatistics(raw)
        envs.reset(seed=0)
        infos = [envs.step(np.arange(4))[4] for _ in range(4)]
    assert infos[1]["episode"]["r"].tolist() == [2, 0, 6, 0]
    assert infos[3]["episode"]["r"].tolist() == [0, 8, 0, 16]
    assert infos[1]["active"].tolist() == infos[3]["_time"].tolist() == [False, True] * 2


def test_an_agent_that_leaves_early_has_its_ending_in_the_same_step():
    with view([PARTY], "SameStep") as envs, view([PARTY]) as later:
        assert envs.reset(seed=0)[1]["active"].tolist() == [True, False, True]
        later.reset(seed=0)
        (observations, _, terminated, _, info), expected = (
            [each.step([0, 0, 0]) for _ in range(2)][-1] for each in (envs, later)
        )
    assert terminated.tolist() == info["_final_obs"].tolist() == [True, False, False]
    assert_same(info["final_obs"][0], expected[0][0])
    assert info["final_info"]["time"][0] == 2 and not observations[0].any()


def test_what_rows_cannot_express_is_refused():
    with ParallelVectorEnv([Party], num_workers=0) as envs, pytest.raises(ValueError, match="Pad"):
        AgentVectorEnv(envs)
    with view([PARTY] * 2, "Disabled") as envs:
        envs.reset()
        with pytest.raises(ValueError, match="only some rows of env 1"):
            envs.reset(options={"reset_mask": np.arange(6) < 4})
        with pytest.raises(ValueError, match="2 actions for 2 envs of 3 agents"):
            envs.step([0, 0])
        envs.step([0] * 6)
        envs.reset(options={"reset_mask": np.arange(6) < 3})
        assert envs.envs.get_attr("time") == (0, 1)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_pool_gives_each_env_the_rows_that_it_has_alone(mode):
    alone = [view([PARTY], mode) for _ in range(3)]
    expected = {env: (*each.reset(seed=env),) for env, each in enumerate(alone)}
    with AgentPool([PARTY] * 3, 2, autoreset_mode=mode, **quick(2)) as pool:
        pool.async_reset(seed=0)
        for _ in range(15):
            *found, info = pool.recv()
            actions = pool.action_space.sample()
            for k, env in enumerate(info["env_id"].tolist()):
                rows, (*arrays, own_info) = slice(3 * k, 3 * k + 3), expected[env]
                assert_same([part[rows] for part in found[: len(arrays)]], arrays)
                assert_same(info["active"][rows], own_info["active"])
                expected[env] = alone[env].step(actions[rows])
            pool.send(actions, info["env_id"])
    for each in alone:
        each.close()


def test_sb3_trains_on_it_and_gets_supersuits_results():
    import supersuit
    from stable_baselines3 import PPO

    from vecenv.pettingzoo.sb3 import AgentVecEnv

    theirs = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(SPREAD()), 2)
    with ParallelVectorEnv([SPREAD] * 2, "SameStep", num_workers=0) as parallel:
        envs = AgentVecEnv(parallel)
        envs.seed(5)
        assert_same(envs.reset(), theirs.reset(seed=5)[0])
        for _ in range(4):
            found, expected = (each.step(np.arange(6) % 5) for each in (envs, theirs))
        assert_same(found[:2], expected[:2])
        assert found[2].all() and found[3][4]["TimeLimit.truncated"] is True
        assert_same(found[3][4]["terminal_observation"], expected[4][4]["terminal_observation"])
        envs.set_attr("max_cycles", 3, indices=[4])
        assert envs.get_attr("max_cycles") == [4, 4, 4, 3, 3, 3]
        assert PPO("MlpPolicy", envs, n_steps=8, batch_size=48).learn(48).num_timesteps == 48
    theirs.close()
    with view([PARTY]) as envs, pytest.raises(ValueError, match="SameStep"):
        AgentVecEnv(envs.envs)


def test_the_views_and_the_pool_resume_from_a_checkpoint():
    env_fns, actions = [partial(Party, alike=True)] * 2, np.arange(6) % 5
    with AgentVectorEnv(ParallelVectorEnv(env_fns, num_workers=0)) as rows:
        rows.reset(seed=0)
        latest, state = rows.step(actions)[0], rows.state_dict()
        expected = rows.step(actions)
        assert_same(rows.load_state_dict(state), latest)
        assert_same(rows.step(actions), expected)
    with AgentPool(env_fns, num_workers=0) as pool:
        pool.async_reset(seed=0)
        pool.send(actions, pool.recv()[4]["env_id"])
        state, expected = pool.state_dict(), pool.recv()
    with AgentPool(env_fns, num_workers=0) as pool:
        assert_same(pool.load_state_dict(state), latest)
        assert_same(pool.recv(), expected)
