"""Resumes an env that cannot be copied, by playing its logged episode again."""

import contextlib
import copy
import numbers
import pickle
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from vecenv.errors import VecEnvError
from vecenv.slices.generators import Generators
from vecenv.storage import layers, recording
from vecenv.storage.attributes import layers_of
from vecenv.storage.checkpoint import Chunks, Pickled
from vecenv.storage.origin import Origin
from vecenv.storage.reading import Reader

_LOOKS = 2  # Some envs start their simulator only in the first reset.


class Replayer:
    """One is made for each env, as soon as that is built."""

    def __init__(self, instance: Any, origin: Origin, env: int, generators: Generators) -> None:
        self._origin = origin
        self._instance, self._env, self._generators = instance, env, generators
        self._built = copy.deepcopy(_numbers(instance))
        self._uncopyable: Collection[int] = ()
        self._looks = _LOOKS

    def start(self) -> dict[str, Any]:
        """For the log: what the env carries into an episode, such as a normaliser's statistics."""
        if self._looks:
            self._looks -= 1
            self._uncopyable = layers.obstacles(layers_of(self._instance), self._origin)
        if not self._uncopyable:
            return {}
        chunks: Chunks = {}
        try:
            copied = layers.save(layers_of(self._instance), self._origin, chunks, self._uncopyable)
        except Exception:  # It is for a save to report, and no reason to fail a reset.
            self._looks = 1
            return {}
        # Counters and settings. A number that was set later, or never changed, may be a handle.
        now, built = _numbers(self._instance), self._built
        changed = {
            depth: {k: v for k, v in now[depth].items() if not same(v, built[depth].get(k, v))}
            for depth in self._uncopyable
        }
        return {"start": (copied, chunks, changed, self._generators.save(self._env))}

    def replay(self, log: bytes) -> Any:
        """Returns the last observation."""
        instance, observation, form = self._instance, None, None
        for kind, data in recording.entries_of(log):
            if kind == recording.FORM:
                form = pickle.loads(data)
            elif kind == recording.RESET:
                entry = pickle.loads(data)
                if "start" in entry:
                    self._restore_start(*entry["start"])
                del entry["python"], entry["numpy"]  # With no workers, these are the caller's.
                recording.restore_random_state(instance, entry)
                observation, _ = instance.reset(**entry["arguments"])
            elif kind == recording.CALL:
                function, arguments = pickle.loads(data)
                with contextlib.suppress(Exception):  # In the run, too, only that call failed.
                    function(instance, *arguments)
            else:
                raw = kind == recording.RAW_ACTION
                action = recording.raw_action(form, data) if raw else pickle.loads(data)
                observation, *_ = instance.step(action)
        return observation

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
    return any(kind == recording.RESET for kind, _ in recording.entries_of(log))


def generator_state(instance: Any) -> Any:
    generator = vars(layers_of(instance)[-1]).get("_np_random")
    return getattr(getattr(generator, "bit_generator", None), "state", None)


def verify(instance: Any, found: Any, observation: Any, generator: Any) -> None:
    if not same(found, observation):
        raise VecEnvError("the replay of its episode led to another observation")
    if not same(generator_state(instance), generator):
        raise VecEnvError("the replay of its episode left np_random in another state")


def _numbers(instance: Any) -> list[dict[str, Any]]:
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
