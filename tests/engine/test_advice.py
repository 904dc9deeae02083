"""An error or a warning suggests what could help, and nothing else."""

import os
import time
import warnings
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest

import vecenv
from tests.support.envs import Echo, Scripted
from tests.support.lockstep import quick


def test_libraries_take_it_for_gymnasiums_class():
    with vecenv.AsyncVectorEnv([Echo], num_workers=0) as envs:
        assert isinstance(envs, gym.vector.AsyncVectorEnv)


def test_a_mistake_in_a_constructor_gets_no_advice():
    with pytest.raises(TypeError) as caught:
        vecenv.AsyncVectorEnv([partial(Echo, typo=1)] * 4, num_workers=1)
    assert str(caught.value).endswith("Raised by env 0 in construction.")


class OnlyOne(Echo):
    def __init__(self):
        if os.environ.get("HAS_SIMULATOR"):
            raise RuntimeError("the simulator is already running")
        os.environ["HAS_SIMULATOR"] = "1"
        super().__init__()


def test_an_env_that_refuses_to_be_second_in_a_process_is_told_of_num_workers():
    with pytest.raises(RuntimeError, match="pass num_workers equal to the number of envs"):
        vecenv.AsyncVectorEnv([OnlyOne] * 2, **quick(1))
    vecenv.AsyncVectorEnv([OnlyOne] * 2, **quick(2)).close()


def test_unequal_bounds_get_advice_only_where_it_can_be_followed():
    def boxes(*shapes_and_bounds):
        return [partial(Scripted, gym.spaces.Box(0, b, s)) for s, b in shapes_and_bounds]

    bounds, shapes = boxes(((2,), 1), ((2,), 2)), boxes(((2,), 1), ((3,), 1))
    with pytest.raises(RuntimeError, match='observation_mode="different"'):
        vecenv.AsyncVectorEnv(bounds, num_workers=0)
    vecenv.AsyncVectorEnv(bounds, observation_mode="different", num_workers=0).close()
    for front, env_fns in ((vecenv.Pool, bounds), (vecenv.AsyncVectorEnv, shapes)):
        with pytest.raises(RuntimeError, match=r"They must be equal\.$"):
            front(env_fns, num_workers=0)


class Player(Echo):
    def reset(self, **arguments):
        Path(f"joined-{self.index}").touch()
        while len(list(Path().glob("joined-*"))) < 2:
            time.sleep(0.1)
        return super().reset(**arguments)


def test_envs_that_wait_for_each_other_are_told_of_num_workers(monkeypatch):
    monkeypatch.setattr("vecenv.engine.siblings._PATIENCE_SECONDS", 0.5)
    players = [partial(Player, index) for index in range(2)]
    with vecenv.AsyncVectorEnv(players, **quick(1)) as envs, warnings.catch_warnings():
        warnings.simplefilter("error", vecenv.StallWarning)
        with pytest.raises(
            vecenv.StallWarning, match=r"env 0 has waited .* queued behind it.*num_workers"
        ):
            envs.reset()
        envs.close(terminate=True)
    envs = vecenv.AsyncVectorEnv(players, step_timeout=0.3, **quick(1))
    with envs, pytest.raises(vecenv.StepTimeout, match="pass num_workers"):
        envs.reset()
    with vecenv.AsyncVectorEnv(players, **quick(2)) as envs:
        assert envs.reset()[0][:, 0].tolist() == [0, 1]
