"""Agents that die early, linger when they are done, or have attributes and infos of their own."""

import csv
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pettingzoo.envs import Lingering, Party
from tests.pettingzoo.test_parallel import parallel_env, parties
from tests.support.compare import assert_same
from vecenv.pettingzoo import AgentPool, AgentVectorEnv, ParallelVectorEnv

EARLY = ((0, 2), (0, 5))


def sb3_rows(env_fns):
    from vecenv.pettingzoo.sb3 import AgentVecEnv

    return AgentVecEnv(ParallelVectorEnv(env_fns, "SameStep", num_workers=0))


def test_agents_that_are_all_done_but_stay_are_reset_as_under_supersuit():
    import supersuit
    from pettingzoo.utils import BaseParallelWrapper

    class Staying(BaseParallelWrapper):
        @property
        def agents(self):
            return list(self.env.possible_agents)

    def make():
        return Staying(parallel_env("mpe2.simple_spread_v4", max_cycles=3))

    theirs = supersuit.pettingzoo_env_to_vec_env_v1(make())
    with AgentVectorEnv(ParallelVectorEnv([make], "SameStep", num_workers=0)) as envs:
        assert_same(envs.reset(seed=1)[0], theirs.reset(seed=1)[0])
        for step in range(1, 8):
            found, expected = (each.step(np.arange(3)) for each in (envs, theirs))
            assert_same(found[0], expected[0])
            assert found[3].tolist() == expected[3].tolist() == [step % 3 == 0] * 3
    theirs.close()


@pytest.mark.parametrize("repeats", [False, True])
def test_an_agent_that_is_done_but_stays_is_not_active(repeats):
    with ParallelVectorEnv([partial(Lingering, EARLY, repeats)], num_workers=0) as envs:
        envs.reset(seed=0)
        seen = []
        for _ in range(7):
            envs.step(envs.action_space.sample())
            seen.append((*envs.get_attr("time"), *(each[0] for each in envs.active.values())))
    assert seen == [(1, 1, 1), (2, 0, 1), (3, 0, 1), (4, 0, 1), (5, 0, 0), (0, 1, 1), (1, 1, 1)]


@pytest.mark.parametrize(
    "make", [partial(Party, EARLY, alike=True), partial(Lingering, EARLY, True)]
)
def test_vecmonitor_logs_each_life_once_with_its_own_length(make):
    from stable_baselines3.common.vec_env import VecMonitor

    envs = VecMonitor(sb3_rows([make]), "log")
    envs.reset()
    steps = [envs.step(np.array([2, 0])) for _ in range(15)]
    envs.close()
    records = [infos[0]["episode"] for *_, infos in steps if "episode" in infos[0]]
    assert [(record["r"], record["l"]) for record in records] == [(6, 2)] * 3
    assert [dones[0] for _, _, dones, _ in steps] == [False, False, False, False, True] * 3
    with open("log.monitor.csv") as log:
        assert [row["l"] for row in csv.DictReader(log.readlines()[1:])] == ["2", "5"] * 3


@settings(max_examples=20)
@given(st.lists(parties, min_size=1, max_size=2))
def test_each_sb3_episode_begins_with_one_whole_life(each):
    envs = sb3_rows([partial(Party, stays, alike=True) for stays in each])
    envs.reset()
    running = [[] for _ in range(envs.num_envs)]
    active = [info["active"] for info in envs.reset_infos]
    for _ in range(24):
        _, _, dones, infos = envs.step(np.zeros(envs.num_envs, int))
        for row, info in enumerate(infos):
            running[row].append(active[row])
            active[row] = info["active"]
            assert ("terminal_observation" in info) == dones[row]
            if dones[row]:
                first, last = each[row // 3][row % 3]
                lived, running[row] = running[row], []
                assert active[row] and lived == sorted(lived, reverse=True)
                if any(lived):
                    assert info["episode"] == {"r": last - first, "l": last - first}
                    assert info["TimeLimit.truncated"] == last % 2 and info["time"] == last
            assert ("episode" in info) == (dones[row] and any(lived))
    envs.close()


def test_a_checkpoint_holds_the_ending_of_a_dead_agent():
    envs, actions = sb3_rows([partial(Party, EARLY, alike=True)]), np.array([2, 0])
    envs.reset()
    for _ in range(3):
        envs.step(actions)
    state, expected = envs.state_dict(), deepcopy([envs.step(actions) for _ in range(3)])
    envs.load_state_dict(state)
    assert_same([envs.step(actions) for _ in range(3)], expected)
    assert expected[1][3][0]["episode"] == {"r": 6, "l": 2}
    envs.close()


@pytest.mark.parametrize("turn_based", [False, True])
def test_set_attr_reaches_the_wrapper_that_has_the_attribute(turn_based):
    from pettingzoo.utils import BaseParallelWrapper, aec_to_parallel, parallel_to_aec

    class Scaled(BaseParallelWrapper):
        scale = 1

        def step(self, actions):
            observations, rewards, *others = self.env.step(actions)
            return observations, dict.fromkeys(rewards, self.scale), *others

    def make():
        env = Scaled(parallel_env("mpe2.simple_spread_v4"))
        return aec_to_parallel(parallel_to_aec(env)) if turn_based else BaseParallelWrapper(env)

    with ParallelVectorEnv([make] * 2, num_workers=0) as envs:
        envs.reset(seed=0)
        envs.set_attr("scale", [10, 20])
        assert envs.get_attr("scale") == (10, 20)
        assert envs.step(envs.action_space.sample())[1]["agent_0"].tolist() == [10, 20]


@pytest.mark.parametrize("key", ["active", "final_obs", "env_id"])
def test_an_agents_info_is_never_overwritten(key):
    class Telling(Party):
        def reset(self, seed=None, options=None):
            return super().reset(seed)[0], {"guest_0": {key: 7}}

    env_fns = [partial(Telling, alike=True)]
    with ParallelVectorEnv(env_fns, num_workers=0) as envs:
        assert envs.reset()[1]["guest_0"][key][0] == 7
        if key == "env_id":
            assert AgentVectorEnv(envs).reset()[1][key][0] == 7
        else:
            with pytest.raises(ValueError, match=f"'guest_0' in env 0 has the key '{key}'"):
                AgentVectorEnv(envs).reset()
    with AgentPool(env_fns, num_workers=0) as pool, pytest.raises(ValueError, match=key):
        pool.async_reset()
        pool.recv()
