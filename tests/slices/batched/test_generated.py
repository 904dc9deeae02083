"""Generated stacks, arguments and orders of calls, against `SyncVectorEnv` to the bit."""

import contextlib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.slices.batched import wrappers as users
from tests.slices.batched.twins import out_of_reach, twins
from tests.support.lockstep import MODES
from vecenv.slices.batched.forms import Recogniser
from vecenv.slices.batched.sharing import why_in_turn

pytestmark = pytest.mark.usefixtures("few_envs_are_batched", "exposed")

NUM_ENVS = 3


def options(function, **choices):
    return st.builds(
        partial, st.just(function), **{k: st.sampled_from(choices[k]) for k in choices}
    )


def core(env_id, **choices):
    checker = {"disable_env_checker": [False, True], "max_episode_steps": [4, 11, 60]}
    return options(gym.make, id=[env_id], **checker, **choices)


def clip_action(env):
    return w.ClipAction(env) if isinstance(env.action_space, gym.spaces.Box) else env


def rescale_action(env, bounds):
    bounded = isinstance(env.action_space, gym.spaces.Box) and env.action_space.is_bounded()
    return w.RescaleAction(env, *map(np.float32, bounds)) if bounded else env


def statistics(env):
    return w.RecordEpisodeStatistics(env, 3, f"episode{str(env).count('<')}")


def frame_stack(env, size, padding):
    return w.FrameStackObservation(env, size, padding_type=padding)


def squash_observation(env):
    return w.TransformObservation(env, np.tanh, None)


def reverse_action(env):
    flip = np.negative if isinstance(env.action_space, gym.spaces.Box) else lambda a: 1 - min(a, 1)
    return w.TransformAction(env, flip, None)


class OwnLimit(w.TimeLimit):
    def __init__(self, env):
        super().__init__(env, 6)


CORES = {
    "classic": core("CartPole-v1", sutton_barto_reward=[False, True])
    | core("Pendulum-v1", g=[10.0, 3, np.float64(9.81)])
    | core("MountainCar-v0", goal_velocity=[0, 0.01])
    | core("MountainCarContinuous-v0")
    | core("Acrobot-v1"),
    "mujoco": core("Hopper-v5", healthy_reward=[1.0, 2], frame_skip=[4, 1])
    | core("HalfCheetah-v4", ctrl_cost_weight=[0.1, 1])
    | core("Swimmer-v5"),
}
WRAPPERS = st.one_of(
    options(w.TimeLimit, max_episode_steps=[3, 9]),
    options(w.NormalizeObservation, epsilon=[1e-8, 0.5, np.float32(0.1)]),
    options(w.NormalizeReward, gamma=[0.99, 1, 0.0], epsilon=[1e-8, 0.5]),
    options(w.ClipReward, min_reward=[None, -0.5, 0, np.float32(0.1)], max_reward=[0.7, 2]),
    options(w.TransformReward, func=[np.float32, round, lambda reward: 0.1 * reward]),
    options(w.MaxAndSkipObservation, skip=[2, 3]),
    options(rescale_action, bounds=[(0, 1), (-3, 2)]),
    options(frame_stack, size=[1, 3], padding=["reset", "zero"]),
    *map(st.just, (w.FlattenObservation, clip_action, statistics, squash_observation)),
    st.sampled_from([reverse_action, users.Onlooker, users.InPlace, users.Noisy]),
    st.sampled_from([users.Delayed, users.Randomised, users.Meddling]),
    st.sampled_from([gym.Wrapper, OwnLimit, users.Shaped]),
)
SCRIPTED = st.sets(st.sampled_from(users.Scripted.DEEDS), max_size=4).map(
    lambda deeds: partial(users.Scripted, deeds=frozenset(deeds))
)
SETTINGS = st.sampled_from(
    [
        ("update_running_mean", False),
        ("update_running_mean", [True, False, True]),
        ("epsilon", [0.1, 0.2, 0.1]),
        ("gamma", np.float32(0.9)),
        ("_max_episode_steps", [2, 5, 30]),
        ("episode_returns", 100),
        ("kinematics_integrator", "semi-implicit"),
        ("book_or_nips", "nips"),
        ("max_speed", 0.002),
        ("_forward_reward_weight", 3.0),
        ("_ctrl_cost_weight", [0.1, 0.3, 0.7]),
        ("gravity", [0.002, 0.0025, 9.8]),
    ]
)
CALLS = st.one_of(
    st.tuples(st.just("play"), st.integers(1, 12), st.sampled_from([None, None, list, "other"])),
    st.tuples(st.just("reset"), st.none() | st.integers(0, 9)),
    st.tuples(
        st.just("reset"), st.none(), st.sampled_from([[True, False, False], [False, True, True]])
    ),
    st.tuples(st.just("assert_same_objects")),
    SETTINGS.map(lambda setting: ("set_attr", *setting)),
)


def build(make, wrappers):
    env = make()
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def check(family, make, wrappers, mode, calls):
    with twins(partial(build, make, wrappers), NUM_ENVS, mode) as pair:
        assert pair.kind == family
        pair.play(5)
        assert not why_in_turn(dict(enumerate(Recogniser().chain(env) for env, _ in pair.pairs)))
        continuous = isinstance(pair.ours.action_space, gym.spaces.Box)
        for name, *arguments in calls:
            if name == "play" and arguments[1] == "other":
                arguments[1] = np.float64 if continuous else np.int32
            getattr(pair, name)(*arguments)
            pair.play(2)
        pair.assert_same_objects()


@pytest.mark.parametrize(
    ("family", "examples"),
    [
        ("classic", 80),
        ("mujoco", 12),
        pytest.param("classic", 1500, marks=[pytest.mark.slow, pytest.mark.timeout(900)]),
        pytest.param("mujoco", 200, marks=[pytest.mark.slow, pytest.mark.timeout(900)]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*WARN")
def test_any_stack_in_any_order_of_calls_equals_sync(family, examples):
    wrappers = st.sampled_from([WRAPPERS, WRAPPERS, SCRIPTED]).flatmap(lambda each: each)
    stacks = st.lists(wrappers, min_size=1, max_size=7)
    cases = given(
        CORES[family], stacks, st.sampled_from(MODES), st.lists(CALLS, max_size=6), st.booleans()
    )

    @settings(max_examples=examples)
    @cases
    def run(make, wrappers, mode, calls, as_in_a_worker):
        with out_of_reach() if as_in_a_worker else contextlib.nullcontext():
            check(family, make, wrappers, mode, calls)

    run()
