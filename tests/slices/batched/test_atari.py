"""ale-py's env under Gymnasium's wrappers, against the real ones to the bit."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.slices.batched.twins import twins
from tests.support.lockstep import DISABLED, MODES, NEXT_STEP, SAME_STEP
from vecenv.slices.batched.wrappers.images import grey

pytestmark = pytest.mark.usefixtures("few_envs_are_batched")


def game(name="Breakout", **arguments):
    return gym.make(f"ale_py:ALE/{name}-v5", **{"frameskip": 1, **arguments})


class UpsideDown(gym.ObservationWrapper):
    def observation(self, observation):
        return observation[::-1]


def preprocessed(arguments=None, below=None, **preprocessing):
    env = game(**arguments or {})
    env = w.AtariPreprocessing(below(env) if below else env, **{"noop_max": 3, **preprocessing})
    return w.FrameStackObservation(env, 4)


def max_and_skip(arguments, grey_first=False, below=None):
    env = game(**arguments)
    env = w.MaxAndSkipObservation(below(env) if below else env, 3)
    if grey_first:
        return w.ResizeObservation(w.GrayscaleObservation(env), (42, 64))
    return w.GrayscaleObservation(w.ResizeObservation(env, (84, 84)), keep_dim=True)


# The limits end episodes in each of a step's frames.
STACKS = {
    "lives": (SAME_STEP, 45, partial(preprocessed, terminal_on_life_loss=True)),
    "colour": (
        NEXT_STEP,
        14,
        partial(
            preprocessed,
            {"name": "Pong", "max_episode_steps": 19},
            w.RecordEpisodeStatistics,
            grayscale_obs=False,
            scale_obs=True,
            screen_size=(64, 42),
        ),
    ),
    "no skip": (
        DISABLED,
        14,
        partial(
            preprocessed,
            {"frameskip": 4, "max_num_frames_per_episode": 40},
            frame_skip=1,
            grayscale_newaxis=True,
        ),
    ),
    "max and skip": (NEXT_STEP, 12, partial(max_and_skip, {"max_episode_steps": 17})),
    "screens read": (
        SAME_STEP,
        10,
        partial(max_and_skip, {"max_episode_steps": 16}, True, UpsideDown),
    ),
}


def assert_equals_the_real_stack(mode, steps, factory):
    # Loading a game takes longer than a short run, so only the long runs have two envs.
    with twins(factory, 2 if steps > 20 else 1, mode) as pair:
        assert pair.kind == "atari"
        pair.play(steps // 2)
        pair.assert_same_objects()
        pair.play(steps // 2, list)
        pair.assert_same_objects()
        assert pair.ends >= len(pair.pairs)


@pytest.mark.parametrize(("mode", "steps", "factory"), STACKS.values(), ids=STACKS)
def test_a_stack_equals_the_real_one(mode, steps, factory, fallbacks):
    assert_equals_the_real_stack(mode, steps, factory)
    assert set(fallbacks) <= {"UpsideDown"}


@pytest.mark.slow
@pytest.mark.timeout(900)
@settings(max_examples=12)
@given(
    name=st.sampled_from(["Breakout", "Pong", "SpaceInvaders", "Adventure"]),
    limit=st.integers(20, 400),
    mode=st.sampled_from(MODES),
    preprocessing=st.fixed_dictionaries(
        {
            "frame_skip": st.integers(1, 5),
            "screen_size": st.sampled_from([84, 64, (80, 105), (200, 250)]),
            "terminal_on_life_loss": st.booleans(),
            "grayscale_obs": st.booleans(),
            "grayscale_newaxis": st.booleans(),
            "scale_obs": st.booleans(),
        }
    ),
)
def test_any_preprocessing_equals_the_real_one(name, limit, mode, preprocessing):
    arguments = {"name": name, "max_episode_steps": limit}
    with twins(partial(preprocessed, arguments, **preprocessing), 2, mode) as pair:
        pair.play(150)
        pair.assert_same_objects()
        assert pair.kind == "atari"


@pytest.mark.parametrize("stride", [37, pytest.param(1, marks=pytest.mark.slow)])
def test_every_colour_gets_gymnasiums_grey(stride):
    colours = np.arange(0, 2**24, stride, np.uint32).view(np.uint8).reshape(-1, 1, 4)[..., :3]
    equal_channels = np.arange(256, dtype=np.uint8).repeat(3).reshape(-1, 1, 3)
    image = np.concatenate([colours, equal_channels])
    env = gym.Wrapper(gym.make("CartPole-v1"))
    env.observation_space = gym.spaces.Box(0, 255, (1, 1, 3), np.uint8)
    assert np.array_equal(grey(image), w.GrayscaleObservation(env).observation(image))
