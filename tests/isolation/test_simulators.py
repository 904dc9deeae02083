"""The real simulators, in the stacks that people use, keep their slices."""

import importlib
import os

import gymnasium as gym
import pytest
from gymnasium import wrappers

import vecenv
from vecenv.envs import DMControlEnv
from vecenv.pettingzoo import ParallelVectorEnv

needs = pytest.mark.needs


def cleanrl_cheetah():
    env = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(gym.make("HalfCheetah-v5")))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(env))
    env = wrappers.TransformObservation(env, lambda obs: obs.clip(-10, 10), None)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: max(-10, min(r, 10)))


def breakout():
    env = wrappers.AtariPreprocessing(gym.make("ale_py:BreakoutNoFrameskip-v4"))
    return wrappers.FrameStackObservation(env, 4)


def pixels():
    env = gym.make("InvertedPendulum-v5", render_mode="rgb_array", width=16, height=16)
    return wrappers.AddRenderObservation(env)


def drawn_cart_pole():
    return wrappers.AddRenderObservation(gym.make("CartPole-v1", render_mode="rgb_array"))


def doom():
    return gym.make("vizdoom.gymnasium_wrapper:VizdoomBasic-v1")


def nethack():
    return gym.make("nle:NetHackScore-v0")


def minigrid():
    only_image = importlib.import_module("minigrid.wrappers").ImgObsWrapper
    return only_image(gym.make("MiniGrid-DoorKey-5x5-v0"))


def dm_control():
    return DMControlEnv("cartpole", "swingup")


@pytest.mark.parametrize(
    "make",
    [
        *(cleanrl_cheetah, breakout, drawn_cart_pole, doom),
        pytest.param(pixels, marks=needs("OpenGL")),
        pytest.param(nethack, marks=needs("nle")),
        pytest.param(minigrid, marks=needs("minigrid")),
        pytest.param(dm_control, marks=needs("dm_control")),
    ],
)
def test_no_false_alarm(make, caplog):
    if make is nethack:
        pytest.importorskip("nle")
    with vecenv.AsyncVectorEnv([make] * 2, affinity=[min(os.sched_getaffinity(0))]) as envs:
        envs.reset(seed=0)
        for _ in range(10):
            envs.step(envs.action_space.sample())
        assert len(envs.workers) == 1, caplog.text
    assert not [record for record in caplog.records if record.name == "vecenv"]


@pytest.mark.parametrize(
    "module", ["mpe2.simple_spread_v4", "pettingzoo.butterfly.cooperative_pong.cooperative_pong"]
)
@pytest.mark.filterwarnings("ignore:.*without specifying any render mode")
def test_no_false_alarm_for_pettingzoo(module, caplog):
    env_fns = [importlib.import_module(module).parallel_env] * 2
    with ParallelVectorEnv(env_fns, affinity=[min(os.sched_getaffinity(0))]) as envs:
        envs.reset(seed=0)
        assert len(envs.workers) == 1, caplog.text
