"""The classic-control cores against Gymnasium's envs, over whole episodes and at their edges."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from tests.slices.batched.twins import twins
from tests.support.compare import assert_same
from tests.support.lockstep import MODES, quick

pytestmark = pytest.mark.usefixtures("few_envs_are_batched")

IDS = ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Acrobot-v1"]


def swinging(pair, observations):
    """Pushes the way the thing already moves, which reaches goals, walls and top speeds."""
    forward = observations[:, -1] > 0
    if isinstance(pair.ours.action_space, gym.spaces.Box):
        return np.abs(pair.actions()) * np.where(forward, 2, -2)[:, None].astype(np.float32)
    return forward * (pair.ours.single_action_space.n - 1)


@pytest.mark.parametrize("steps", [260, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("env_id", IDS)
def test_whole_episodes_equal_gymnasiums(env_id, steps, fallbacks):
    with twins(partial(gym.make, env_id), 6) as pair:
        assert pair.kind == "classic"
        observations = pair.step(pair.actions())[0]
        for step in range(steps):
            observations = pair.step(swinging(pair, observations))[0]
            if step % 50 == 0:
                pair.assert_same_objects()  # Observations are rounded, and the states are not.
        pair.assert_same_objects()
        assert pair.ends >= 4
        assert len(fallbacks) <= (steps // 5 if "Continuous" in env_id else 0)


@pytest.mark.parametrize("count", [4, 30])
@pytest.mark.parametrize("integrator", ["euler", "semi-implicit"])
@pytest.mark.parametrize("sutton_barto", [False, True])
def test_few_cartpoles_and_many_equal_gymnasiums(count, integrator, sutton_barto, fallbacks):
    with twins(partial(gym.make, "CartPole-v1", sutton_barto_reward=sutton_barto), count) as pair:
        pair.set_attr("kinematics_integrator", integrator)
        pair.play(2)
        pair.set_attr("state", [np.array([2.39, 1.0, 0.2 * (k % 2), 1.0]) for k in range(count)])
        for _ in range(4):
            pair.play(25)
            pair.assert_same_objects()
        assert (pair.kind, pair.ends > 2 * count, fallbacks) == ("classic", True, [])


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Acrobot-v1"])
def test_squares_are_rounded_as_the_envs_round_them(env_id):
    # `x ** 2` and `x * x` differ for one number in a thousand, so this takes many.
    with twins(partial(gym.make, env_id, disable_env_checker=True), 50) as pair:
        pair.play(60)
        pair.assert_same_objects()


@pytest.mark.parametrize("mode", MODES)
def test_autoreset_modes_over_uneven_slices(mode):
    with twins(partial(gym.make, "CartPole-v1"), 7, mode, **quick(2)) as pair:
        pair.play(80)
        assert (pair.kind, pair.ends >= 15) == ("classic", True)


@pytest.mark.parametrize(
    "state", [(0.0, 0.1, 0.0, 0.0), np.array([1, 0, 0, 0]), np.full(4, 0.1, np.float32)]
)
def test_a_state_of_another_type_can_be_set(state):
    with twins(partial(gym.make, "CartPole-v1")) as pair:
        pair.play(3)
        pair.set_attr("state", [state] * 3)
        pair.play(3)
        pair.assert_same_objects()
        assert pair.kind == "classic"


@pytest.mark.parametrize("env_id", ["CartPole-v1", "MountainCar-v0", "Acrobot-v1"])
def test_an_action_outside_the_space_is_refused_by_its_env(env_id):
    with twins(partial(gym.make, env_id)) as pair:
        pair.play(3)
        with pytest.raises((AssertionError, IndexError), match="env 1"):
            pair.ours.step(np.array([0, 3, 1]))


def test_a_state_that_was_handed_out_does_not_change():
    with twins(partial(gym.make, "CartPole-v1")) as pair:
        pair.play(3)
        found, expected = (envs.get_attr("state") for envs in (pair.ours, pair.theirs))
        pair.play(3)
        assert_same(found, expected)


def test_a_pole_that_has_fallen_before_gives_no_reward():
    with twins(partial(gym.make, "CartPole-v1")) as pair:
        pair.play(3)
        pair.set_attr("steps_beyond_terminated", 1)
        pair.set_attr("state", [np.array([3.0, 0, 0, 0])] * 3)
        assert pair.step(pair.actions())[1].tolist() == [0, 0, 0]
