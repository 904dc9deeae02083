"""Real simulators, against the run that never stopped."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

import vecenv
from tests.support.compare import assert_same
from tests.support.resuming import assert_resumes, play, started, vector
from vecenv.envs import AtariEnv, DMControlEnv, DoomEnv, SeedNetHack

slow = partial(pytest.param, marks=pytest.mark.slow)


def weaken_gravity(env):
    env.unwrapped.model.opt.gravity[2] = -3.7
    env.unwrapped.model.opt.timestep /= 2


@pytest.mark.parametrize(
    ("name", "fast"),
    [("Ant-v5", True), ("Ant-v5", False), slow("Humanoid-v5", True), slow("Reacher-v5", True)],
)
def test_mujoco_resumes_with_a_changed_model(name, fast):
    def make():
        return wrappers.NormalizeObservation(gym.make(name, max_episode_steps=25))

    assert_resumes(make, 18, 15, prepare=lambda envs: envs.apply(weaken_gravity), fast=fast)


def test_views_of_mujocos_data_and_its_renderer_stay_live():
    class Height(gym.RewardWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.place = env.unwrapped.data.body("torso").xpos

        def reward(self, reward):
            return self.place[2]

    def make():
        return Height(gym.make("Hopper-v5", render_mode="rgb_array", width=32, height=32))

    with started(vector(make, 1)) as envs:
        envs.render()
        state, expected = envs.state_dict(), (play(envs, 9), envs.render())
        envs.load_state_dict(state)
        assert_same((play(envs, 9), envs.render()), expected)


class Recompiling(gym.Wrapper):
    """Gives the pendulum another mass, and one more marker, at each reset."""

    markers = 0

    def reset(self, *, seed=None, options=None):
        import mujoco

        core, self.markers = self.unwrapped, self.markers + 1
        added = f'<site pos="0 0 {self.markers}"/>' * self.markers
        xml = Path(core.fullpath).read_text().replace("<worldbody>", f"<worldbody>{added}")
        self.model = core.model = mujoco.MjModel.from_xml_string(xml)
        core.model.body_mass[2] *= 1 + self.markers
        core.data = mujoco.MjData(core.model)
        core.mujoco_renderer.model, core.mujoco_renderer.data = core.model, core.data
        self.angle = core.data.qpos[1:]
        return super().reset(seed=seed, options=options)

    def step(self, action):
        observation, _, *rest = super().step(action)
        assert self.model is self.unwrapped.model is self.unwrapped.mujoco_renderer.model
        return observation, self.angle[0] + self.model.nsite, *rest


@pytest.mark.parametrize("workers", [(0, 0), (2, 1)])
def test_a_model_that_is_compiled_anew_at_each_reset_resumes(workers):
    def make():
        return Recompiling(gym.make("InvertedPendulum-v5", max_episode_steps=4))

    assert_resumes(make, 7, 9, workers)


def test_dm_control_resumes_with_a_model_that_was_reloaded():
    pytest.importorskip("dm_env")
    from dm_control.suite import cartpole

    def reload(env):
        xml, assets = cartpole.get_model_and_assets()
        longer = xml.replace(b"<worldbody>", b"<worldbody><site/>").replace(
            b'mass="1"', b'mass="3"'
        )
        env.physics.reload_from_xml_string(longer, assets)

    make = partial(DMControlEnv, "cartpole", "swingup", max_episode_steps=12)
    assert_resumes(make, 5, 14, prepare=lambda envs: envs.apply(reload), count=1, fast=False)


def test_an_ants_checkpoint_is_within_its_share_of_five_megabytes_for_64():
    with started(vector(partial(gym.make, "Ant-v5"), 8)) as envs:
        play(envs, 30)
        assert len(envs.state_dict()["data"]) < 5e6 * 8 / 64


@pytest.mark.parametrize("task", [("finger", "turn_easy"), slow(("quadruped", "escape"))])
def test_dm_control_resumes(task):
    pytest.importorskip("dm_env")
    assert_resumes(partial(DMControlEnv, *task, max_episode_steps=12), 17, 14, count=1)


def preprocessed(game):
    env = gym.make(f"ale_py:ALE/{game}-v5", frameskip=1, repeat_action_probability=0.6)
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4)


@pytest.mark.parametrize(
    "make",
    [
        partial(preprocessed, "SpaceInvaders"),
        slow(partial(AtariEnv, "breakout", repeat_action_probability=0.6, max_episode_steps=50)),
        *(slow(partial(preprocessed, game)) for game in ("Qbert", "Pong", "Seaquest", "Enduro")),
    ],
)
def test_atari_resumes_with_sticky_actions(make):
    with vector(make, 1) as unbroken, vector(make, 1) as saved, vector(make, 1) as resumed:
        for envs in (unbroken, saved):
            play(started(envs), 35)
        for _ in range(5):
            resumed.load_state_dict(saved.state_dict())
            assert_same(saved.apply(screen), unbroken.apply(screen))
            expected = play(unbroken, 4)
            assert_same(play(saved, 4), expected)
            assert_same(play(resumed, 4), expected)


def test_the_emulators_of_one_worker_each_get_their_own_last_action():
    make = partial(AtariEnv, "pong", repeat_action_probability=0.9, noop_max=1)
    with started(vector(make, 2)) as envs:
        for _ in range(20):
            envs.step([2, 3])
        state, expected = envs.state_dict(), play(envs, 12)
        envs.load_state_dict(state)
        assert_same(play(envs, 12), expected)


def screen(env):
    return env.unwrapped.ale.getScreenRGB()


@pytest.mark.filterwarnings("ignore:.*(swig|Swig|pkg_resources)")
def test_box2d_is_replayed():
    def make():
        return wrappers.NormalizeObservation(gym.make("LunarLander-v3", max_episode_steps=30))

    assert_resumes(make, 45, 40, (1, 2), checkpoints=True)


def test_vizdoom_is_replayed():
    name = "vizdoom.gymnasium_wrapper:VizdoomBasic-v1"
    make = partial(gym.make, name, frame_skip=4, max_episode_steps=8)
    with started(vector(make, 1, 1, checkpoints=True)) as envs:
        play(envs, 13)
        state, expected = envs.state_dict(), play(envs, 12)
    with vector(make, 1, 1, checkpoints=True) as envs:
        envs.load_state_dict(state)
        assert_same(play(envs, 12), expected)


def test_a_later_episode_of_doomenv_is_refused_even_by_the_engine_that_played_it():
    import vizdoom

    make = partial(DoomEnv, cfg_path=f"{vizdoom.scenarios_path}/basic.cfg", max_episode_steps=3)
    with started(vector(make, 1, 1, checkpoints=True)) as envs:
        play(envs, 5)
        with pytest.raises(vecenv.VecEnvError, match="does not verify"):
            envs.load_state_dict(envs.state_dict())


def test_nethack_is_replayed_and_unseeded_does_not_verify():
    pytest.importorskip("nle")
    make = partial(gym.make, "NetHackScore-v0", fix_moon_phase=True, max_episode_steps=20)
    assert_resumes(lambda: SeedNetHack(make()), 30, 25, (1, 2), checkpoints=True)
    with vector(make, 1, 1, checkpoints=True) as envs:
        envs.reset(seed=0)
        envs.step(np.ones(1, int))
        with pytest.raises(vecenv.VecEnvError, match=r"env 0 .* does not verify"):
            envs.load_state_dict(envs.state_dict())
