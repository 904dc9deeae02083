"""Resumes an env that cannot be copied, by playing its logged episode again."""

import contextlib
import copy
import numbers
import pickle
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import Env

from vecenv.errors import VecEnvError
from vecenv.slices.generators import Generators
from vecenv.storage import layers, recording
from vecenv.storage.attributes import layers_of
from vecenv.storage.checkpoint import Chunks, Pickled
from vecenv.storage.origin import Origin
from vecenv.storage.reading import Reader

_TRIAL_RESETS = 2  # Some envs start their simulator only in the first reset.


class Replayer:
    """Notes how each episode of one env starts, and replays it. Make it when the env is new."""

    def __init__(self, instance: Env, origin: Origin, env: int, generators: Generators) -> None:
        self._origin = origin
        self._instance, self._env, self._generators = instance, env, generators
        self._built = copy.deepcopy(_numbers(instance))
        self._uncopyable: Collection[int] = ()
        self._trials_left = _TRIAL_RESETS
        """At how many more resets to find out which layers cannot be copied."""

    def start(self) -> dict[str, Any]:
        """For the log: what the env carries into an episode, such as a normaliser's statistics."""
        if self._trials_left:
            self._trials_left -= 1
            self._uncopyable = layers.obstacles(layers_of(self._instance), self._origin)
        if not self._uncopyable:
            return {}
        chunks: Chunks = {}
        try:
            copied = layers.save(layers_of(self._instance), self._origin, chunks, self._uncopyable)
        except Exception:  # A save will report the error. It is no reason to fail a reset.
            self._trials_left = 1
            return {}
        # Counters and settings. A number that was set later, or never changed, may be a handle.
        now, built = _numbers(self._instance), self._built
        changed = {
            depth: {k: v for k, v in now[depth].items() if not same(v, built[depth].get(k, v))}
            for depth in self._uncopyable
        }
        return {"start": (copied, chunks, changed, self._generators.save(self._env))}

    def replay(self, log: bytes) -> Any:
        """Play a logged episode again, and return its last observation."""
        observation = None
        for kind, function, args, kwargs in recording.events(log, self._instance, self._rewind):
            if kind == "call":
                with contextlib.suppress(Exception):  # In the run, too, only that call failed.
                    function(*args, **kwargs)
            else:
                observation, *_ = function(*args, **kwargs)
        return observation

    def _rewind(self, instance: Env, entry: dict[str, Any]) -> None:
        """Put the env into the state that a logged reset began in."""
        if "start" in entry:
            self._restore_start(*entry["start"])
        del entry["python"], entry["numpy"]  # With no workers, these generators are the caller's.
        recording.restore_random_state(instance, entry)

    def _restore_start(
        self, copied: Pickled, chunks: Chunks, changed: dict[int, dict[str, Any]], drawn: Any
    ) -> None:
        layers.prepare(layers_of(self._instance), self._origin, copied, Reader(chunks))()
        for depth, values in changed.items():
            own = vars(layers_of(self._instance)[depth])
            for name, value in (copy.deepcopy(self._built[depth]) | values).items():
                if isinstance(value, np.ndarray) and np.shape(own.get(name)) == value.shape:
                    if not same(own[name], value):
                        own[name][...] = value  # The simulator may hold its address.
                elif not same(own.get(name), value):
                    own[name] = value
        self._generators.load(self._env, drawn)


def has_an_episode(log: bytes) -> bool:
    """Whether the log holds a reset."""
    return any(kind == recording.RESET for kind, _ in recording.entries_of(log))


def generator_state(instance: Env) -> dict[str, Any] | None:
    """The state of the env's `np_random`, if that has been made."""
    generator = vars(layers_of(instance)[-1]).get("_np_random")
    return getattr(getattr(generator, "bit_generator", None), "state", None)


def verify(instance: Env, found: object, observation: object, generator: object) -> None:
    """Raise unless a replay ended with the saved observation and `generator_state`."""
    if not same(found, observation):
        raise VecEnvError("the replay of its episode led to another observation")
    if not same(generator_state(instance), generator):
        raise VecEnvError("the replay of its episode left np_random in another state")


def _numbers(instance: Env) -> list[dict[str, Any]]:
    """Each layer's numeric attributes. An empty container may later hold the simulator's parts."""
    return [
        {name: value for name, value in vars(layer).items() if _is_numeric(value)}
        for layer in layers_of(instance)
    ]


def _is_numeric(value: Any) -> bool:
    if type(value) in (list, tuple, deque, set, dict):
        items = value.values() if type(value) is dict else value
        return bool(items) and all(map(_is_numeric, items))
    if type(value) is np.ndarray:
        return value.flags.owndata and value.dtype.kind in "biuf"
    return isinstance(value, numbers.Number | np.bool_)


def same(a: Any, b: Any) -> bool:
    """Whether two nests of arrays are equal to the bit."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple | deque) and isinstance(b, list | tuple | deque):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, np.ndarray | np.generic | float) and np.asarray(a).dtype != object:
        return np.shape(a) == np.shape(b) and np.asarray(a).tobytes() == np.asarray(b).tobytes()
    return type(a) is type(b) and ((a == b) is True or pickle.dumps(a) == pickle.dumps(b))
