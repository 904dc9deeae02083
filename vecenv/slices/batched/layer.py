"""What the batched forms of all envs and wrappers have in common."""

from typing import Any

import numpy as np
from gymnasium import Env

from vecenv.slices.batched.batch import Batch
from vecenv.slices.batched.watch import Snapshot, Watch, same_values

Objects = dict[int, Any]
"""The real env or wrapper at one depth, by env. Its class is never imported, so it has no type."""

_PLAIN_TYPES = {type(None), bool, int, float, str, bytes, np.float64}


class Unbatchable(Exception):
    """Says why a slice steps its envs one by one, starting with the name of the class concerned."""


class Layer:
    """Steps the objects at one depth of a slice's envs, and with them all that lies beneath.

    A layer keeps no state of its own. It reads the real objects and writes to them in each step,
    so the real code can reset an env, or take over a step, at any moment.
    """

    reads_observations = False
    """Whether the layer needs the observations of the layer beneath."""
    saving = 0.0
    """Roughly the microseconds that the layer saves for each env. See `stack.break_even`."""
    cost = 0.0
    """Roughly the microseconds that the layer adds to a step, however few the envs."""

    def __init__(self, objects: Objects, inner: "Layer | None", snapshot: Snapshot) -> None:
        """A core has no `inner`. Layers with no `Custom` one between them share a `snapshot`."""
        self.objects = objects
        if inner is not None:
            self.inner: Layer = inner
        self.snapshot, self.watcher = snapshot, snapshot.watcher
        self.first = next(iter(objects.values()))
        each = snapshot.add(lambda env, watch: self.settings(objects[env], watch))
        self.common = each[0]
        """The settings of `first`."""
        self.alike = _is_plain(self.common) and all(same_values(each[0], one) for one in each)
        """Whether all the objects have the same settings, in plain numbers."""

    def settings(self, instance: Any, watch: Watch) -> tuple:
        """The values that the batched form takes from `first`, for all the envs."""
        return ()

    def unchanged(self) -> bool:
        """Whether `first` can still stand for all the envs."""
        return self.alike and not self.snapshot.broken

    def require_alike(self) -> None:
        name = type(self.first).__name__
        if not _is_plain(self.common):
            raise Unbatchable(f"{name} has a setting that is not a Python number or a float64")
        if not self.alike:
            raise Unbatchable(f"{name} has settings that differ between a worker's envs")

    def step(self, batch: Batch) -> None:
        """Take `batch.actions`, and fill in the results."""
        raise NotImplementedError

    def step_each(self, batch: Batch) -> None:
        """Leave this step to the real objects, from this depth down."""
        objects = self.objects
        results = batch.for_each(lambda env, action: objects[env].step(action), batch.actions)
        batch.accept(dict(zip(batch.ids, results, strict=True)))

    def finish_for_real(self, env: int, result: tuple) -> tuple:
        """The wrapper's own `step`, given what the env beneath has already returned.

        This serves for what is rare and intricate, such as the end of an episode.
        """
        wrapper = self.objects[env]
        beneath, wrapper.env = wrapper.env, _Stepped(wrapper.env, result)
        try:
            return wrapper.step(None)
        finally:
            wrapper.env = beneath


class _Stepped:
    """Stands in for an env whose step has been taken."""

    def __init__(self, env: Env, result: tuple) -> None:
        self._env, self._result = env, result

    def step(self, action: object) -> tuple:
        return self._result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


def _is_plain(value: object) -> bool:
    """Whether NumPy promotes a setting in a batch as it does alone, which a float32 is not."""
    if type(value) is tuple or type(value) is list:
        return all(map(_is_plain, value))
    return type(value) in _PLAIN_TYPES
