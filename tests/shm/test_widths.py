"""No index wraps."""

import shutil
from functools import partial

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import vecenv
from tests.support.envs import Echo, echoes
from tests.support.lockstep import SAME_STEP, quick
from vecenv.shm.segment import Layout, Segment
from vecenv.shm.widths import ENV_ID, check_fits


@pytest.mark.parametrize("count", [255, 256, 257, 65_537])
def test_each_env_gets_its_own_action_and_row(count):
    ids = np.arange(count)
    with vecenv.AsyncVectorEnv(echoes(count, 2), autoreset_mode=SAME_STEP, **quick(2)) as envs:
        envs.reset()
        observations, rewards, _, _, info = envs.step(ids[::-1])
        assert (observations[:, 0] == ids).all() and (info["index"] == ids).all()
        assert (observations[:, 3] == ids[::-1]).all() and (rewards == ids[::-1]).all()
        assert envs.step(ids)[4]["final_obs"][-1].tolist() == [count - 1, 0, 2, count - 1]
        observations, _ = envs.reset(seed=1, options={"reset_mask": ids == count - 1})
        assert np.flatnonzero(observations[:, 1] == 2).tolist() == [count - 1]
        assert envs.get_attr("np_random_seed", env_id=count - 1) == (count,)
        with pytest.raises(ArithmeticError, match=f"env {count - 1} in step"):
            envs.step(count - 2 - ids)


class Wide(Echo):
    """Two envs' slots for the first part of this action take 4 GiB. All else lies behind."""

    action_space = spaces.Tuple([spaces.MultiBinary(2**28), Echo.action_space])

    def step(self, action):
        return super().step(action[1])


def offset_in_its_mapping(array):
    address = array.ctypes.data
    for mapping in psutil.Process().memory_maps(grouped=False):
        start, stop = (int(bound, 16) for bound in mapping.addr.split("-"))
        if start <= address < stop:
            return address - start


@pytest.mark.parametrize("reserve", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_offsets_past_4_gib(monkeypatch, reserve):
    if not reserve:  # The wide slots are never touched, and so need no memory.
        monkeypatch.setattr(Segment, "reserve", lambda *_: None)
        usage = shutil.disk_usage("/dev/shm")._replace(free=2**40)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    # A batched Box of this size would take gigabytes for its bounds.
    monkeypatch.setattr("vecenv.vector.batch_space", lambda space, n: spaces.Tuple([space] * n))
    env_fns = [partial(Wide, 0), partial(Wide, 1)]
    with vecenv.AsyncVectorEnv(env_fns, copy=False, **quick(2)) as envs:
        envs.reset()
        observations, rewards, _, _, info = envs.step(([None, None], np.array([11, 12])))
        assert offset_in_its_mapping(observations) > 2**32
        assert observations.tolist() == [[0, 0, 1, 11], [1, 0, 1, 12]]
        assert rewards.tolist() == [11, 12] and info["half"].tolist() == [5.5, 6]


def test_a_size_beyond_its_width_is_refused():
    check_fits("The number of envs", 2**31 - 1, ENV_ID)
    with pytest.raises(ValueError, match=r"envs is 2,147,483,648, .* ends at 2,147,483,647"):
        check_fits("The number of envs", 2**31, ENV_ID)
    with pytest.raises(ValueError, match="size of the shared arrays"):
        Layout().add((2**31, 2**31), np.float32)
