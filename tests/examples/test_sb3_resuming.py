"""The manual's SB3 run, killed and resumed."""

import os
import signal

import pytest

from tests.support.fronts import finish, script, start
from tests.support.pages import ROOT, python_blocks

torch = pytest.importorskip("torch")
sb3 = pytest.importorskip("stable_baselines3")

KILLER = """
import itertools, os, signal
from stable_baselines3 import PPO

def train(self, calls=itertools.count(1), train=PPO.train):
    train(self)
    if next(calls) == 3:
        os.kill(os.getpid(), signal.SIGKILL)

PPO.train = train
"""


def weights():
    model = sb3.PPO.load(torch.load("run.pt", weights_only=False)["model"])
    return model.num_timesteps, torch.from_numpy(model.policy.parameters_to_vector())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:You have specified a mini")
def test_ppo_killed_and_resumed_ends_with_the_weights_of_an_unbroken_run(monkeypatch):
    (code,) = [each for each in python_blocks(ROOT / "docs" / "sb3.md") if "run.pt" in each]
    # Fresh workers would each import torch, which takes longer than the training.
    code = code.replace("SubprocVecEnv))", 'SubprocVecEnv, vec_env_kwargs={"context": "fork"}))')
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    status, _, errors = finish(start(script(KILLER + code)))
    assert status == -signal.SIGKILL, errors
    steps, early = weights()
    exec(code, {})
    resumed = weights()
    os.remove("run.pt")
    exec(code, {})
    unbroken = weights()
    assert (steps, resumed[0], unbroken[0]) == (640, 1280, 1280)
    assert torch.equal(resumed[1], unbroken[1]) and not torch.equal(early, unbroken[1])
