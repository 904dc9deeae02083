"""One step of some envs, on its way down through the layers and up again."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy import ndarray

from vecenv.shm.channel import ACTIVITY, STEP, activity

Column = Any
"""A value for each env: a list of them, an array whose rows they are, or a `DictColumn`.

Types count, since they decide what NumPy promotes to. So Python's floats come in a list, and
NumPy's scalars in either form.
"""

STEPPING = activity(STEP, 0)
"""Plus an env's index, what the ACTIVITY word holds while that env is stepped."""

_layout = attrgetter("shape", "dtype", "strides")
_FLOATS = {float, np.float64}


class DictColumn:
    """A dict of arrays for each env, held as an array for each key."""

    def __init__(self, arrays: dict[str, ndarray]) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def __getitem__(self, row: int) -> dict[str, ndarray]:
        return {key: part[row, ...] for key, part in self.arrays.items()}


class Batch:
    """The columns have a row for each of `ids`, which ascend. All else is keyed by env."""

    def __init__(
        self, ids: Sequence[int], actions: Column, words: Any, errors: dict[int, Exception]
    ) -> None:
        self.ids = ids
        self.actions = actions
        self.observations: Column = None
        self.rewards: Column = None
        self.terminated: set[int] = set()
        self.truncated: set[int] = set()
        self.info_columns: dict[str, Column] = {}
        self.info_form: Any = None
        """Stands for the keys and dtypes of `info_columns`."""
        self.infos: dict[int, Any] = {}
        """Whole infos, which take the place of those envs' rows in `info_columns`."""
        self.words = words
        self.errors = errors
        """An env that raises leaves the batch, as the layers above would never have seen it."""
        self._index: Any = None

    def index(self) -> Any:
        """What picks these envs from an array with a row for every env."""
        if self._index is None:
            ids, count = self.ids, len(self.ids)
            adjacent = ids[-1] - ids[0] < count
            self._index = slice(ids[0], ids[0] + count) if adjacent else np.array(ids, np.intp)
        return self._index

    def row(self, env: int) -> int:
        return bisect_left(self.ids, env)

    def info(self, row: int) -> Any:
        env = self.ids[row]
        if env in self.infos:
            return self.infos[env]
        return {key: column[row] for key, column in self.info_columns.items()}

    def for_each(self, function: Callable[[int, Any], Any], column: Column) -> list[Any]:
        """`function(env, value)` for each env. Those for which it raises leave the batch."""
        results, words, failed = [], self.words, False
        for env, value in zip(self.ids, column):  # noqa: B905
            words[ACTIVITY] = STEPPING + env
            try:
                results.append(function(env, value))
            except Exception as error:
                self.errors[env], failed = error, True
        if failed:
            self.drop_failed()
        return results

    def leave_out(self, envs: list[int]) -> None:
        """Before the step. With cheap envs most steps have one that resets, so this is lean."""
        ids, kept = self.ids, bytearray(b"\1") * len(self.ids)
        for env in envs:
            kept[bisect_left(ids, env)] = False
        (rows,) = np.frombuffer(kept, bool).nonzero()
        self._index = rows + ids[0] if ids[-1] - ids[0] < len(ids) else np.take(ids, rows)
        self.ids, self.actions = self._index.tolist(), take(self.actions, rows)

    def drop_failed(self) -> None:
        kept = [row for row, env in enumerate(self.ids) if env not in self.errors]
        self.ids, self._index = take(self.ids, kept), None
        self.actions = take(self.actions, kept)
        self.observations = take(self.observations, kept)
        self.rewards = take(self.rewards, kept)
        self.info_columns = {key: take(column, kept) for key, column in self.info_columns.items()}
        self.terminated.difference_update(self.errors)
        self.truncated.difference_update(self.errors)
        for env in self.errors:
            self.infos.pop(env, None)


def take(column: Column, rows: Any) -> Column:
    if type(column) is ndarray:
        return column.take(rows, 0)
    return None if column is None else [column[row] for row in rows]


def stacked(column: Column) -> ndarray | None:
    """A column as an array of numbers, if the rows of that are just like its values."""
    if type(column) is not ndarray:
        kinds = {*map(type, column)}
        if kinds == {ndarray}:
            alike = len({*map(_layout, column)}) == 1
            # Another order in memory would carry over to results, and change the order of sums.
            if not (alike and column[0].ndim and column[0].flags.c_contiguous):
                return None
        elif len(kinds) != 1 or not issubclass(kinds.pop(), np.number):
            return None
        column = np.array(column)
    return column if column.dtype.kind in "iuf" else None


def float_rewards(column: Column) -> ndarray | None:
    """For what treats Python's floats as it does NumPy's."""
    if type(column) is ndarray:
        return column if column.dtype == np.float64 and column.ndim == 1 else None
    return np.array(column, np.float64) if _FLOATS.issuperset(map(type, column)) else None
