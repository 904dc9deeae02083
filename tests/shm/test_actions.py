"""An action reaches its env as the caller gave it, and is the env's to keep."""

import threading
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.support.compare import assert_same
from tests.support.envs import Scripted, Word
from tests.support.lockstep import quick

BOX = spaces.Box(-1, 1, (2,))


def listening(space, count=2, num_workers=0, env=Scripted):
    envs = vecenv.AsyncVectorEnv([partial(env, None, space)] * count, **quick(num_workers))
    envs.reset()
    return envs


@pytest.mark.parametrize("num_workers", [0, 2])
def test_actions_are_neither_cast_nor_checked(num_workers):
    batches = [
        np.array([[0.1, 1e300], [np.nan, -0.0]]),
        np.array([[1, 2], [3, 4]], np.int8),
        np.array([[2**64 - 1, 0], [1, 2]], np.uint64),
        np.arange(8, dtype=np.float32).reshape(2, 4)[::-1, ::2],
        np.ones((2, 2), np.longdouble) > 0,
        np.ones((2, 3)),
        [[0.1, 0.2], [0.3, 0.4]],
        [[1, 0.5], [True, 2]],
        [[2**70, 1], [2, 3]],
        [(1, 2), None],
        [np.ones(2, np.float16), np.ones(2)],
    ]
    with listening(BOX, 2, num_workers) as envs:
        for batch in batches:
            envs.step(batch)
        expected = tuple([batch[env] for batch in batches] for env in range(2))
        assert_same(envs.get_attr("actions"), expected)


def test_a_generator_of_actions_is_accepted():
    with listening(spaces.Discrete(5)) as envs:
        envs.step(action for action in (3, 4))
        assert_same(envs.get_attr("actions"), ([3], [4]))


def test_tensors_become_numpy():
    torch = pytest.importorskip("torch")
    values = np.array([[0.5, 0.25], [1, 2]], np.float32)
    tensor = torch.tensor(values, requires_grad=True)
    with listening(spaces.Dict(move=BOX, fire=spaces.Discrete(2))) as envs:
        fire = torch.tensor([0, 1])
        for move in (tensor, tensor.bfloat16(), list(tensor)):
            envs.step({"move": move, "fire": list(fire) if type(move) is list else fire})
        expected = [[{"fire": np.int64(env), "move": values[env]}] * 3 for env in range(2)]
        expected = [[{k: a[k] for k in envs.single_action_space} for a in e] for e in expected]
        assert_same(list(envs.get_attr("actions")), expected)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("shape", [(2,), (5,)], ids=["in a slot", "too long for one"])
def test_the_caller_may_reuse_its_array_at_once(num_workers, shape):
    with listening(BOX, 2, num_workers) as envs:
        actions = np.empty((2, *shape))
        for value in range(5):
            actions[:] = value
            envs.step_async(actions)
            actions[:] = -1
            envs.step_wait()
        assert_same(envs.get_attr("actions"), ([np.full(shape, float(v)) for v in range(5)],) * 2)


class Vandal(Scripted):
    def step(self, action):
        action[0] += 1
        return super().step(action)


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("action", [np.array([1.0, 0.5]), np.ones(3), [1, 0.5]])
def test_an_env_that_changes_its_action_changes_no_one_elses(num_workers, action):
    action = action.copy()
    with listening(BOX, 2, num_workers, Vandal) as envs:
        envs.step([action, action])
        assert [got[0][0] for got in envs.get_attr("actions")] == [2, 2]
    assert action[0] == 1


NESTED = spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([BOX, Word()]))
WORDS = [{"word": "z"}] * 4
FULL = {"a": [0] * 4, "b": (np.zeros((4, 2)), WORDS)}


@pytest.mark.parametrize(
    ("actions", "error", "message"),
    [
        ({**FULL, "a": [0, 1]}, ValueError, r"actions\['a'\] holds 2 actions for 4 envs"),
        ({**FULL, "b": (np.zeros((5, 2)), WORDS)}, ValueError, "holds 5 actions for 4 envs"),
        ({**FULL, "b": (np.zeros((4, 2)), WORDS[:3])}, ValueError, r"\['b'\]\[1\] holds 3"),
        ({**FULL, "a": 1}, TypeError, "one action for each of 4 envs; found 1"),
        ({**FULL, "a": np.array(1)}, TypeError, "one action for each of 4 envs"),
        ({"a": [0] * 4}, ValueError, r"actions\['b'\]\[0\] is missing"),
        ([FULL] * 4, ValueError, "nested like the action space"),
        ({**FULL, "a": [0, 0, 0, threading.Lock()]}, TypeError, "cannot be pickled"),
    ],
)
def test_a_refused_batch_steps_no_env(actions, error, message):
    with listening(NESTED, 4, 2) as envs:
        with pytest.raises(error, match=message):
            envs.step(actions)
        envs.step(FULL)
        assert [len(got) for got in envs.get_attr("actions")] == [1] * 4
