"""Infos keep Gymnasium's format, and every value."""

import enum
import itertools
import threading
from collections import OrderedDict
from functools import partial

import numpy as np
import pytest

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Scripted
from tests.support.lockstep import oracle, quick


def batch(*infos, num_workers=0):
    env_fns = [partial(Scripted, info=info) for info in infos]
    with vecenv.AsyncVectorEnv(env_fns, **quick(num_workers)) as envs:
        envs.reset()
        return envs.step([0] * len(infos))[4]


def objects(*values):
    array = np.empty(len(values), object)
    for row, value in enumerate(values):
        array[row] = value
    return array


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((1, 2.7, 3.9), np.array([1.0, 2.7, 3.9])),
        ((True, 5), np.array([1, 5])),
        ((np.float32(1), 0.1), np.array([1.0, 0.1])),
        ((np.uint8(1), 300), np.array([1, 300])),
        ((1, float("nan")), np.array([1.0, np.nan])),
        ((np.array(["a"]), np.array(["abc"])), np.array([["a"], ["abc"]])),
        ((1.5, None), objects(1.5, None)),
        ((1, "7"), objects(1, "7")),
        ((1, 2**70), objects(1, 2**70)),
        ((2**53 + 1, 0.5), objects(2**53 + 1, 0.5)),
        ((np.ones(2), 3.0), objects(np.ones(2), 3.0)),
        ((np.ones(2), np.ones(3)), objects(np.ones(2), np.ones(3))),
        (({"a": 1}, 2), objects({"a": 1}, 2)),
        ((2, {"a": 1}), objects(2, {"a": 1})),
        # Gymnasium loses nothing here, so its container stands.
        ((1, 2.0), np.array([1, 2])),
        ((np.float32(1), 0.5), np.array([1, 0.5], np.float32)),
        ((None, 1), objects(None, 1)),
    ],
)
def test_a_container_is_widened_only_where_a_value_would_be_lost(values, expected):
    info = batch(*({"key": value} for value in values))
    assert_same(info, {"key": expected, "_key": np.ones(len(values), bool)})


def test_an_envs_own_underscored_key_outranks_the_mask():
    assert_same(
        batch({"k": 1, "_k": 7}, {"k": 2, "_k": 8}),
        {"k": np.array([1, 2]), "_k": np.array([7, 8]), "__k": np.ones(2, bool)},
    )


class Chatty(Scripted):
    """Gives one info after another."""

    def __init__(self, infos):
        super().__init__()
        self.infos = itertools.cycle(infos)

    def step(self, action):
        return *super().step(action)[:4], next(self.infos)


def assert_infos_equal_sync(*infos_of_each_env):
    env_fns = [partial(Chatty, infos) for infos in infos_of_each_env]
    steps = max(map(len, infos_of_each_env)) + 1
    with vecenv.AsyncVectorEnv(env_fns, **quick(2)) as envs, oracle(env_fns) as sync:
        found, expected = (
            [each.reset(), *(each.step([0] * len(env_fns)) for _ in range(steps))]
            for each in (envs, sync)
        )
    assert_same(found, expected)


def test_keys_may_be_sparse_nested_or_late():
    episode = {"episode": {"r": 1.5, "l": 3, "deep": {"seen": np.arange(3)}, "empty": {}}}
    assert_infos_equal_sync(
        [{}, {}, {"late": 1}, episode],
        [{"lives": 3}, {"lives": 2, "episode": {"l": 9}}, {}],
        [{}, OrderedDict(episode=OrderedDict(r=2.5)), {0: 1, ("a", 1): 2.0}, {"final_obs": 3}],
    )


def test_values_of_any_size_arrive():
    sizes = (31, 32, 33, 5000, 32768, 32769, 10_000_000 // 8)
    arrays = [{"array": np.arange(size, dtype=float)} for size in sizes]
    assert_infos_equal_sync(arrays, [{}], [{"text": "x" * 10_000_000}, {}])


def test_an_env_may_invent_keys_for_ever():
    invented = [{f"key {number}": number} for number in range(400)]
    assert_infos_equal_sync(invented, invented[::-1])


@pytest.mark.parametrize("context", ["fork", None])
def test_classes_that_a_function_defined_come_back_as_themselves(context):
    class Status(enum.IntEnum):
        RUNNING = 4
        ABORTED = -1

    class Note:
        def text(self):
            return "mine"

    method = Note.text
    infos = [{"status": Status.ABORTED}, {"status": Status.RUNNING, "note": Note()}]
    env_fns = [partial(Scripted, info=info) for info in infos]
    with vecenv.AsyncVectorEnv(env_fns, context=context, num_workers=1) as envs:
        envs.reset()
        info = envs.step([0, 0])[4]
    assert info["status"][0] is Status.ABORTED and info["status"][1] is Status.RUNNING
    assert type(info["note"][1]) is Note and Note.text is method


def test_an_info_that_cannot_be_pickled_is_named():
    with pytest.raises(vecenv.VecEnvError, match=r"keys \['lock'\] cannot be pickled.*\n.*env 1"):
        batch({}, {"lock": threading.Lock()}, num_workers=1)
