import gymnasium as gym
import pytest

pytest.importorskip("torchrl.collectors")  # This also hushes the warnings of its import.

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import vecenv
from tests.trainers.weights import assert_learns_the_same, weights


def train_dqn(env):
    torch.manual_seed(0)
    env.set_seed(0)
    network = torch.nn.Linear(4, 2)
    before, episodes = weights(network), 0
    actor = QValueActor(network, in_keys=["observation"], spec=env.action_spec_unbatched)
    explorer = TensorDictSequential(actor, EGreedyModule(env.action_spec, eps_init=0.5))
    loss = DQNLoss(actor, action_space=env.action_spec_unbatched)
    target, optimizer = SoftUpdate(loss, eps=0.9), torch.optim.Adam(loss.parameters(), 0.01)
    collector = Collector(
        env, explorer, frames_per_batch=128, total_frames=512, auto_register_policy_transforms=False
    )
    for batch in collector:
        episodes += int(batch["next", "done"].sum())
        optimizer.zero_grad()
        loss(batch.reshape(-1))["loss"].backward()
        optimizer.step()
        target.step()
    collector.shutdown()
    return before, weights(network), episodes


def cartpoles(make_vec, vectorization, autoreset):
    keywords = {"autoreset_mode": autoreset}
    return GymWrapper(make_vec("CartPole-v1", 4, vectorization, keywords))


def test_dqn_learns_the_same_weights_as_on_gymnasium(env_of_the_manual):
    theirs = cartpoles(gym.make_vec, "sync", "Disabled")
    assert_learns_the_same(train_dqn, env_of_the_manual("torchrl"), theirs)


def test_it_does_with_same_step_autoreset_too():
    ours = cartpoles(vecenv.make_vec, "async", "SameStep")
    assert_learns_the_same(train_dqn, ours, cartpoles(gym.make_vec, "sync", "SameStep"))
