"""The numbers in an env's formulas, such as its gravity, which may differ from env to env."""

import operator
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy import ndarray

from vecenv.slices.batched.layer import Objects, Unbatchable
from vecenv.slices.batched.watch import Watcher

_NUMBERS = {int, float, np.float64}


def _operator(function: Callable[[Any, Any], Any]) -> Callable[["PerEnv", Any], Any]:
    def method(self: "PerEnv", other: Any) -> Any:
        if type(other) is ndarray:
            return function(self.like(other), other)
        return PerEnv([*map(function, self.values, each_env(other))])

    return method


class PerEnv:
    """A number for each env, which a formula can use in place of one number for all.

    An array would not do. A Python float takes the dtype of the array that it meets, and its
    powers are rounded otherwise. So these stay Python's numbers until they meet an array, whose
    last axis must be the envs.
    """

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values

    def like(self, *others: Any) -> ndarray:
        """As an array of the dtype that each number would be promoted to beside `others`."""
        return np.array(self.values, np.result_type(self.values[0], *others))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        samples = [each.values[0] if type(each) is PerEnv else each for each in inputs]
        arrays = [each.like(*samples) if type(each) is PerEnv else each for each in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __neg__(self) -> "PerEnv":
        return PerEnv([-value for value in self.values])

    __add__ = __radd__ = _operator(operator.add)
    __mul__ = __rmul__ = _operator(operator.mul)
    __sub__, __rsub__ = _operator(operator.sub), _operator(lambda own, other: other - own)
    __truediv__ = _operator(operator.truediv)
    __rtruediv__ = _operator(lambda own, other: other / own)
    __pow__ = _operator(operator.pow)


def each_env(number: Any) -> Any:
    """An iterable with each env's value, for a `PerEnv` or for one number."""
    return number.values if type(number) is PerEnv else repeat(number)


class Parameters:
    """Gives the envs' parameters, and reads them again whenever other code has run."""

    def __init__(
        self, objects: Objects, read: Callable[[Any], tuple], watcher: Watcher, name: str
    ) -> None:
        """`read` gives one env's parameters from its entry in `objects`. `name` is for messages."""
        self._objects, self._read, self._watcher = objects, read, watcher
        self._alike = read(next(iter(objects.values())))
        self.types = [*map(type, self._alike)]
        self._alike_in = -1
        """The last turn in which all the envs had the same numbers."""
        if not _NUMBERS.issuperset(self.types):
            raise Unbatchable(f"{name} has a setting that is not a Python number or a float64")
        if self.of([*objects]) is None:
            raise Unbatchable(f"{name} has a setting whose type differs between a worker's envs")

    def of(self, ids: Sequence[int]) -> tuple | None:
        """Each parameter of these envs, as one number or a `PerEnv`. None if a type has changed.

        While all the envs have the same numbers, and keep them, the tuple is the same object.
        """
        if self._alike_in == self._watcher.turn:
            return self._alike
        try:
            rows = [*map(self._read, map(self._objects.__getitem__, ids))]
        except Exception:  # The real env will raise it too.
            rows = []
        count = len(ids)
        if [*map(type, chain.from_iterable(rows))] != self.types * count:
            self._watcher.outdated = True
            return None
        if rows.count(rows[0]) < count:
            columns = zip(*rows, strict=True)
            return tuple(
                each[0] if each.count(each[0]) == count else PerEnv(each) for each in columns
            )
        if rows[0] != self._alike:
            self._alike = rows[0]
        if count == len(self._objects):
            self._alike_in = self._watcher.turn
        return self._alike
