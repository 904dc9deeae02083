"""Gymnasium's vector wrappers give the same results on vecenv as on `SyncVectorEnv`."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import vector

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Frames, echoes
from tests.support.lockstep import DISABLED, SAME_STEP, oracle, quick, record

pendulums = [partial(gym.make, "Pendulum-v1", max_episode_steps=length) for length in (4, 7, 9)]
frames = [partial(Frames, index) for index in range(3)]
blackjacks = [partial(gym.make, "Blackjack-v1")] * 3

ONE = np.ones(1, np.float32)
STACKS = {
    "ClipAction": (pendulums, vector.ClipAction),
    "ClipReward": (pendulums, partial(vector.ClipReward, min_reward=-1)),
    "DictInfoToList": (echoes(3, length=4), vector.DictInfoToList),
    "DtypeObservation": (echoes(3), partial(vector.DtypeObservation, dtype=np.float64)),
    "FilterObservation": (blackjacks, partial(vector.FilterObservation, filter_keys=[0, 2])),
    "FlattenObservation": (blackjacks, vector.FlattenObservation),
    "GrayscaleObservation": (frames, vector.GrayscaleObservation),
    "NormalizeObservation": (pendulums, vector.NormalizeObservation),
    "NormalizeReward": (pendulums, vector.NormalizeReward),
    "RescaleAction": (pendulums, partial(vector.RescaleAction, min_action=-ONE, max_action=ONE)),
    "ReshapeObservation": (pendulums, partial(vector.ReshapeObservation, shape=(1, 3))),
    "TransformReward": (pendulums, partial(vector.TransformReward, func=np.tanh)),
    # This one writes into the observations that it is given.
    "VectorizeTransformObservation": (
        frames,
        partial(
            vector.VectorizeTransformObservation,
            wrapper=gym.wrappers.TransformObservation,
            func=np.invert,
            observation_space=None,
        ),
    ),
}


@pytest.mark.parametrize("name", STACKS)
def test_a_wrapper_gives_the_same_results(name):
    env_fns, wrapper = STACKS[name]
    workers = quick(2 if env_fns is frames else 0)
    with vecenv.AsyncVectorEnv(env_fns, **workers) as envs, oracle(env_fns) as sync:
        assert_same(record(wrapper(envs), 20), record(wrapper(sync), 20))


def test_final_infos_become_lists_as_they_do_on_sync():
    env_fns = echoes(3, length=4)
    with (
        vecenv.AsyncVectorEnv(env_fns, autoreset_mode=SAME_STEP, **quick(2)) as envs,
        oracle(env_fns, SAME_STEP) as sync,
    ):
        assert_same(record(vector.DictInfoToList(envs), 9), record(vector.DictInfoToList(sync), 9))


def test_episode_statistics_are_those_of_the_episodes():
    with vecenv.AsyncVectorEnv(echoes(2, length=3), **quick(2)) as envs:
        wrapped = vector.RecordEpisodeStatistics(envs)
        wrapped.reset()
        infos = [wrapped.step([step, 10 * step])[4] for step in range(1, 8)]
        wrapped.close()
        assert envs.closed
    assert [info["episode"]["r"].tolist() for info in infos if "episode" in info] == [
        [1 + 2 + 3, 60],
        [5 + 6 + 7, 180],
    ]


def test_a_partial_reset_keeps_the_other_envs_episode_statistics():
    with vecenv.AsyncVectorEnv(echoes(2, length=2), autoreset_mode=DISABLED, num_workers=0) as envs:
        wrapped = vector.RecordEpisodeStatistics(envs)
        wrapped.reset()
        wrapped.step([1, 10])
        wrapped.reset(options={"reset_mask": np.array([True, False])})
        assert wrapped.step([2, 20])[4]["episode"]["r"].tolist() == [0, 30]
