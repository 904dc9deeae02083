"""The same envs twice: on vecenv, and on Gymnasium's `SyncVectorEnv` as the oracle."""

import contextlib
from collections import deque
from unittest import mock

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

import vecenv
from tests.support.compare import assert_same
from tests.support.lockstep import DISABLED, NEXT_STEP, oracle
from vecenv.slices.batched.stack import Stack

_CLOCKS = {"t", "t_start", "time_queue", "episode_start_time", "episode_times"}
_SCRATCH = {"_previous_data", "_cached_spec", "_pooled", "_last_screen"}
_HOOKS = {"step", "__reduce_ex__"}  # On the env beneath a custom wrapper, while that runs.
_PHYSICS = ("qpos", "qvel", "ctrl", "xpos", "cfrc_ext", "qacc_warmstart")
_DATA = (bool, int, float, str, type(None), np.ndarray, np.generic)
_built = []


class _Noting:
    """A factory that lets a test reach what it builds in this process."""

    def __init__(self, factory):
        self.factory = factory

    def __call__(self):
        _built.append(self.factory())
        return _built[-1]


class Twins:
    def __init__(self, ours, theirs, our_envs):
        self.ours, self.theirs = ours, theirs
        self.pairs = [*zip(our_envs, [mended.env for mended in theirs.envs], strict=False)]
        self.rng, self.ends = np.random.default_rng(0), 0

    @property
    def kind(self):
        (kind,) = {worker.kind for worker in self.ours.stats().workers}
        return kind

    @property
    def reason(self):
        return self.ours.stats().workers[0].reason

    def reset(self, seed=None, mask=None):
        results = [
            envs.reset(seed=seed, options=None if mask is None else {"reset_mask": np.array(mask)})
            for envs in (self.ours, self.theirs)
        ]
        assert_same(*map(timeless, results))

    def actions(self, dtype=None):
        """Continuous ones go a little past the usual bounds. `list` gives Python's numbers."""
        space = self.ours.action_space
        if isinstance(space, gym.spaces.Box):
            actions = self.rng.uniform(-1.2, 1.2, space.shape).astype(space.dtype)
        else:
            actions = self.rng.integers(space.nvec)
        return actions.tolist() if dtype is list else actions.astype(dtype or actions.dtype)

    def step(self, actions):
        found, expected = self.ours.step(actions), self.theirs.step(actions.copy())
        assert_same(timeless(found), timeless(expected))
        ended = expected[2] | expected[3]
        self.ends += ended.sum()
        if ended.any() and self.ours.autoreset_mode is DISABLED:
            self.reset(mask=ended)
        return found

    def play(self, steps, dtype=None):
        for _ in range(steps):
            self.step(self.actions(dtype))

    def set_attr(self, name, values):
        self.ours.set_attr(name, values)
        for k, (_, env) in enumerate(self.pairs):
            env.set_wrapper_attr(name, values[k] if type(values) is list else values)

    def assert_same_objects(self):
        """As any call would find them."""
        self.ours.get_attr("render_mode")
        for ours, theirs in self.pairs:
            assert_same(state_of(ours), state_of(theirs), "state")


@contextlib.contextmanager
def twins(factory, num_envs=3, mode=NEXT_STEP, seed=7, **options):
    factories = factory if type(factory) is list else [factory] * num_envs
    options = {"num_workers": 0, **options}
    with (
        vecenv.AsyncVectorEnv([*map(_Noting, factories)], autoreset_mode=mode, **options) as ours,
        oracle(factories, mode) as theirs,
    ):
        pair = Twins(ours, theirs, _built.copy())
        _built.clear()
        pair.reset(seed)
        yield pair


def out_of_reach():
    """Within this, `num_workers=0` trusts that only calls reach the envs, as a worker does."""
    real = Stack.__init__
    return mock.patch.object(
        Stack,
        "__init__",
        lambda stack, envs, recogniser, exposed=False: real(stack, envs, recogniser),
    )


def timeless(value):
    """Without what depends on a clock."""
    if isinstance(value, dict):
        return {key: timeless(item) for key, item in value.items() if key not in _CLOCKS}
    return type(value)(map(timeless, value)) if type(value) in (tuple, list) else value


def state_of(value):
    """All the data in an env and its wrappers."""
    if isinstance(value, gym.Env | RunningMeanStd):
        skipped = _CLOCKS | _SCRATCH | _HOOKS
        return {name: state_of(item) for name, item in vars(value).items() if name not in skipped}
    if isinstance(value, list | tuple | deque):
        return [type(value).__name__, *map(state_of, value)]
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if type(value).__name__ == "MjData":
        return [getattr(value, name).copy() for name in _PHYSICS]
    if type(value).__name__ == "ALEInterface":
        return value.getRAM(), value.getFrameNumber()
    return value if isinstance(value, _DATA) else None
