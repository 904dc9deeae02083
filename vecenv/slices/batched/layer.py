"""What the batched forms of all envs and wrappers have in common."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import chain
from typing import Any

import numpy as np

from vecenv.slices.batched.batch import Batch

_PLAIN_TYPES = {type(None), bool, int, float, str, bytes, np.float64}


class Unbatchable(Exception):
    """Says why a slice takes the plain path. It starts with the name of the layer."""


class Layer:
    """Steps the objects at one depth of a slice's envs, and with them all that lies beneath.

    A layer keeps no state of its own. It reads the real objects and writes to them in each step,
    so the real code can reset an env, or take over a step, at any moment.
    """

    reads_observations = False
    """Whether it needs the observations of the layer beneath."""
    saving = 0.0
    """Roughly the microseconds that it saves for each env. See `stack.break_even`."""
    cost = 0.0
    """Roughly the microseconds that it adds to a step, however few the envs."""

    def __init__(self, objects: dict[int, Any], inner: Any, watched: bool) -> None:
        """`watched` says that the stack has code of the user's, which may change any object."""
        self.objects, self.inner, self.watched = objects, inner, watched
        self.first = next(iter(objects.values()))
        settings = self.settings(self.first)
        self._types = [*map(type, settings)]
        self._settings = deepcopy(settings) if _is_plain(settings) else None
        self.alike = self._have_settings([*objects.values()])
        """Whether all the objects have the same settings, in plain numbers."""

    def settings(self, instance: Any) -> tuple:
        """The values that the batched form takes from `first`, for all the envs."""
        return ()

    def unchanged(self, ids: Sequence[int]) -> bool:
        """Whether `first` can still stand for these envs."""
        if not (self.alike and self.watched):
            return self.alike
        return self._have_settings([self.first, *map(self.objects.__getitem__, ids)])

    def _have_settings(self, objects: list[Any]) -> bool:
        try:
            found = [*map(self.settings, objects)]
            types = [*map(type, chain.from_iterable(found))]
            return types == self._types * len(found) and found == [self._settings] * len(found)
        except (AttributeError, TypeError, ValueError):  # Set to something of another kind.
            return False

    def require_alike(self) -> None:
        name = type(self.first).__name__
        if self._settings is None:
            raise Unbatchable(f"{name} has a setting that is not a Python number or a float64")
        if not self.alike:
            raise Unbatchable(f"{name} has settings that differ between a worker's envs")

    def ready(self, instance: Any) -> bool:
        """False while an object needs the plain path, as it may for its first steps."""
        return True

    def step(self, batch: Batch) -> None:
        """Take `batch.actions`, and fill in the results."""
        raise NotImplementedError

    def settle(self) -> None:
        """Do what the steps have left out because nothing could see it."""

    def step_each(self, batch: Batch) -> None:
        """Leave this step to the real objects, from this depth down."""

        def step(env: int, action: Any) -> tuple[Any, Any]:
            observation, reward, terminated, truncated, info = self.objects[env].step(action)
            if terminated:
                batch.terminated.add(env)
            if truncated:
                batch.truncated.add(env)
            batch.infos[env] = info
            return observation, reward

        results = batch.for_each(step, batch.actions)
        batch.observations = [observation for observation, _ in results]
        batch.rewards = [reward for _, reward in results]

    def finish_for_real(self, env: int, result: tuple) -> tuple:
        """The wrapper's own `step`, given what the env beneath has already returned.

        For what is rare and intricate, such as the end of an episode.
        """
        wrapper = self.objects[env]
        beneath, wrapper.env = wrapper.env, _Stepped(wrapper.env, result)
        try:
            return wrapper.step(None)
        finally:
            wrapper.env = beneath


class _Stepped:
    """Stands in for an env whose step has been taken."""

    def __init__(self, env: Any, result: tuple) -> None:
        self._env, self._result = env, result

    def step(self, action: Any) -> tuple:
        return self._result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


def _is_plain(value: Any) -> bool:
    """Other numbers, such as a float32, would be promoted differently in a batch."""
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return type(value) in _PLAIN_TYPES


def array_setting(array: np.ndarray) -> tuple:
    """An array in a form that `settings` can return."""
    return array.dtype.char, array.shape, array.tobytes()
