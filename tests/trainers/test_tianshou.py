import gymnasium as gym
import numpy as np
import pytest

pytest.importorskip("tianshou")

import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

import vecenv.envpool
from tests.trainers.weights import assert_learns_the_same, weights

# Tianshou says this of EnvPool's own infos too.
pytestmark = pytest.mark.filterwarnings("ignore:Stacking arrays with different shapes")


def train_dqn(env):
    torch.manual_seed(0)
    np.random.seed(0)
    network = Net(state_shape=4, action_shape=2, hidden_sizes=[16])
    before = weights(network)
    actions = gym.spaces.Discrete(2)
    policy = DiscreteQLearningPolicy(model=network, action_space=actions, eps_training=0.5)
    dqn = DQN(policy=policy, optim=AdamOptimizerFactory(lr=0.01))
    collector = Collector(dqn, env, VectorReplayBuffer(1000, 4), exploration_noise=True)
    dqn.run_training(
        OffPolicyTrainerParams(
            training_collector=collector,
            max_epochs=1,
            epoch_num_steps=400,
            collection_step_num_env_steps=80,
            update_step_num_gradient_steps_per_sample=0.025,
            show_progress=False,
        )
    )
    collector.collect(n_episode=6)  # This drops envs one by one.
    env.close()
    return before, weights(network), collector.collect_episode


def seeded_envs(env_id):
    def make(seed):
        env = gym.make(env_id)
        env.np_random = np.random.default_rng(seed)  # As reset(seed=) would, but with no draw.
        return env

    return DummyVectorEnv([lambda seed=seed: make(seed) for seed in range(4)])


def test_dqn_learns_the_same_weights_as_on_its_own_envs(env_of_the_manual):
    assert_learns_the_same(train_dqn, env_of_the_manual("tianshou"), seeded_envs("CartPole-v1"))


def test_it_does_on_an_id_that_envpool_lacks(monkeypatch):
    def make():
        return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))

    monkeypatch.setitem(gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", make))
    ours = vecenv.envpool.make_gymnasium("Own-v0", num_envs=4, seed=0)
    assert_learns_the_same(train_dqn, ours, seeded_envs("Own-v0"))
