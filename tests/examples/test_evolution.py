"""The example of evolution strategies."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np

from tests.examples.scripts import load

evolution = load("evolution")


def test_evolution_learns_cartpole():
    _, means = evolution.main(["--generations", "7"])
    assert means[0] < 100 and means[-1] > 350


def test_evolution_finds_the_weights_of_a_plain_loop_with_continuous_actions():
    line = ["--env", "Pendulum-v1", "--generations", "2", "--pairs", "2"]
    env = gym.make("Pendulum-v1")
    alone = SimpleNamespace(
        single_observation_space=env.observation_space,
        single_action_space=env.action_space,
        map=lambda function, items: [function(env, item) for item in items],
    )
    expected, _ = evolution.train(alone, evolution.parse_arguments(line))
    assert expected.all() and np.array_equal(evolution.main(line)[0], expected)
