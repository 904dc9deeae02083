"""Whoever reads or changes the envs, and whenever, finds and gets what `SyncVectorEnv` gives."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as w

import vecenv
from tests.slices.batched import wrappers as users
from tests.slices.batched.twins import state_of, twins
from tests.support.compare import assert_same
from tests.support.lockstep import MODES, record
from vecenv.slices.batched.slice import BatchedSlice

small = pytest.mark.usefixtures("few_envs_are_batched")


@small
def test_with_no_workers_an_env_that_was_handed_out_can_be_changed(exposed):
    with twins(partial(gym.make, "CartPole-v1")) as pair:
        pair.play(3)
        for envs in (pair.ours, pair.theirs):
            for env in envs.get_attr("unwrapped"):
                env.gravity = 1.6
        pair.play(20)


@small
def test_with_no_workers_the_envs_are_whole_between_steps(exposed):
    for env_id in ("CartPole-v1", "Hopper-v5"):
        with twins(partial(gym.make, env_id), 2) as pair:
            pair.play(3)
            kept = [[getattr(env.unwrapped, "state", None) for env in both] for both in pair.pairs]
            pair.play(3)
            for (ours, theirs), states in zip(pair.pairs, kept, strict=True):
                assert_same(state_of(ours), state_of(theirs))
                assert_same(*states)


class Reusing(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.buffer = np.zeros(env.observation_space.shape, np.float32)

    def observation(self, observation):
        self.buffer[:] = observation
        return self.buffer


@pytest.mark.parametrize("function", [lambda obs: obs, lambda obs: obs * 1])
@small
def test_a_reused_buffer_reaches_a_frame_stack_as_it_does_alone(function):
    def factory():
        env = w.TransformObservation(Reusing(gym.make("Pendulum-v1")), function, None)
        return w.FrameStackObservation(env, 3)

    with twins(factory) as pair:
        pair.play(8)
        assert pair.kind == "classic"


PHYSICS = {
    "CartPole-v1": "gravity masspole total_mass length polemass_length tau force_mag x_threshold",
    "Pendulum-v1": "g m l dt max_torque",
    "MountainCar-v0": "force gravity max_speed",
    "MountainCarContinuous-v0": "power max_action max_speed",
    "Acrobot-v1": "LINK_MASS_1 LINK_MASS_2 LINK_LENGTH_1 LINK_COM_POS_2 LINK_MOI dt MAX_VEL_1",
    "Hopper-v5": "_forward_reward_weight _ctrl_cost_weight _healthy_reward init_qpos",
    "Humanoid-v4": "_ctrl_cost_weight _healthy_reward",
    "Ant-v5": "_contact_cost_weight",
    "Reacher-v5": "_reward_dist_weight _reward_control_weight",
}


class RandomPhysics(gym.Wrapper):
    def __init__(self, env, names, kind):
        super().__init__(env)
        self.kind, self.usual = kind, {name: getattr(env.unwrapped, name) for name in names}

    def reset(self, **arguments):
        result, core = self.env.reset(**arguments), self.unwrapped
        for name, usual in self.usual.items():
            setattr(core, name, usual * self.kind(self.np_random.uniform(0.8, 1.2)))
        if hasattr(core, "model"):
            core.model.body_mass[1:] *= self.np_random.uniform(0.8, 1.2)
            core.model.opt.timestep *= self.np_random.uniform(0.8, 1.2)
            core.frame_skip = int(self.np_random.integers(1, 4))
        return result


@small
@pytest.mark.parametrize("kind", [float, np.float64])
@pytest.mark.parametrize(
    ("env_id", "count"), [*((env_id, 3) for env_id in PHYSICS), ("CartPole-v1", 16)]
)
def test_envs_whose_physics_differ_stay_batched(env_id, count, kind, batch_sizes):
    def factory():
        return RandomPhysics(gym.make(env_id, max_episode_steps=9), PHYSICS[env_id].split(), kind)

    with twins(factory, count, MODES[count % 2]) as pair:
        pair.play(20)
        pair.play(4, np.float64 if pair.ours.single_action_space.shape else None)
        pair.assert_same_objects()
        assert max(batch_sizes) == count or ("Continuous" in env_id and kind is np.float64)
        assert min(batch_sizes) > 0 or "Continuous" in env_id


class FirstChanges(gym.Wrapper):
    """Env 0, whose settings stand for those of all, changes them in its second reset."""

    def reset(self, *, seed=None, options=None):
        if seed is None and self.unwrapped.np_random_seed == 7:
            self.env.epsilon = 0.5
        return self.env.reset(seed=seed, options=options)


@small
def test_one_envs_reset_does_not_change_its_neighbours_step():
    def factory(limit):
        return FirstChanges(
            w.NormalizeObservation(gym.make("Pendulum-v1", max_episode_steps=limit))
        )

    with twins([partial(factory, limit) for limit in (4, 50, 50)]) as pair:
        pair.play(8)


class Freezing(gym.Wrapper):
    def step(self, action):
        self.above.update_running_mean = self.np_random.random() < 0.8
        return self.env.step(action)


@small
def test_a_wrapper_may_change_one_above_it():
    def factory():
        inner = Freezing(gym.make("Pendulum-v1"))
        inner.above = w.NormalizeObservation(inner)
        return inner.above

    with twins(factory) as pair:
        pair.play(12)


@pytest.fixture
def examinations(monkeypatch):
    found, real = [], BatchedSlice._examine
    monkeypatch.setattr(BatchedSlice, "_examine", lambda self: found.append(self) or real(self))
    return found


def test_calls_and_checkpoints_cost_no_new_examination(examinations, batch_sizes):
    with twins(lambda: users.cleanrl_mujoco(gym.make("Pusher-v5")), 2) as pair:
        pair.ours.state_dict(), pair.ours.get_attr("spec")  # The first pickle marks the classes.
        examinations.clear()
        for step in range(25):
            pair.ours.get_attr("render_mode")
            pair.set_attr("_reward_near_weight", step / 10)
            if step % 5 == 4:
                pair.ours.load_state_dict(pair.ours.state_dict())
            pair.play(1)
        assert (pair.kind, len(examinations), sum(batch_sizes)) == ("mujoco", 0, 2 * 23)


class Rebuilding(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        seed = self.np_random.integers(99).item() if seed is None else seed
        self.env = gym.make("CartPole-v1", disable_env_checker=True)
        return self.env.reset(seed=seed)


def test_envs_that_keep_changing_are_seldom_examined(examinations):
    with twins(lambda: Rebuilding(gym.make("CartPole-v1")), 16) as pair:
        pair.play(120)
        assert pair.ends > 60 and len(examinations) <= 11
        assert "change too often" in pair.reason


def test_steps_that_the_real_envs_must_take_soon_go_to_the_plain_path(batch_sizes):
    with vecenv.AsyncVectorEnv([partial(gym.make, "CartPole-v1")] * 32, num_workers=0) as envs:
        record(envs, 750, policy=lambda: np.ones(32, np.uint8))
        assert max(batch_sizes) == 0 and len(batch_sizes) < 700
        record(envs, 350)
        assert max(batch_sizes) == 32
