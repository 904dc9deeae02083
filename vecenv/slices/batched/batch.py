"""One step of some envs, on its way down through the layers and up again."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter, setitem
from typing import Any

import numpy as np
from numpy import ndarray

from vecenv.shm.channel import ACTIVITY, STEP, activity

Column = Any
"""A value for each env: a list of them, an array whose rows they are, or a `DictColumn`.

Types count, since they decide what NumPy promotes to. So Python's floats come in a list, and
NumPy's scalars in either form.
"""

StepResult = tuple[Any, Any, Any, Any, Any]
"""What one env's `step` returns."""

STEPPING = activity(STEP, 0)
"""The ACTIVITY word holds this number plus an env's index while that env is stepped."""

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
    """The actions and results of one step of the envs in `ids`, which ascend.

    Each `Column` has a row for each of `ids`. The sets and dicts are keyed by env.
    """

    def __init__(
        self, ids: Sequence[int], actions: Column, words: Any, errors: dict[int, Exception]
    ) -> None:
        self.ids = ids
        self.actions = actions
        self.observations: Column = None
        self.rewards: Column = None
        self.terminated: set[int] = set()
        self.truncated: set[int] = set()
        self.raw_flags: dict[int, tuple[Any, Any]] = {}
        """Terminated and truncated as real code returned them, unless they are Python's bools."""
        self.info_columns: dict[str, Column] = {}
        self.info_form: Hashable = None
        """A value that changes whenever the keys or dtypes of `info_columns` do."""
        self.infos: dict[int, Any] = {}
        """Whole infos, which take the place of those envs' rows in `info_columns`."""
        self.words = words
        self.errors = errors
        """By env, what it raised. Such an env leaves the batch, unseen by the layers above."""
        self.seconds: dict[int, float] | None = None
        """If the step is timed: what each env's custom wrappers have taken."""
        self._index: slice | ndarray | None = None

    def part(self, ids: Sequence[int], actions: Column, errors: dict[int, Exception]) -> "Batch":
        """A step that some of these envs take within this one."""
        part = Batch(ids, actions, self.words, errors)
        part.seconds = self.seconds
        return part

    def index(self) -> slice | ndarray:
        """The index of these envs in an array that has a row for every env."""
        if self._index is None:
            ids, count = self.ids, len(self.ids)
            adjacent = ids[-1] - ids[0] < count
            self._index = slice(ids[0], ids[0] + count) if adjacent else np.array(ids, np.intp)
        return self._index

    def row(self, env: int) -> int:
        """An env's row in the columns."""
        return bisect_left(self.ids, env)

    def info(self, row: int) -> Any:
        """The info of one row, as the real code would have returned it."""
        env = self.ids[row]
        if env in self.infos:
            return self.infos[env]
        return {key: column[row] for key, column in self.info_columns.items()}

    def flags(self, env: int) -> tuple[Any, Any]:
        """Terminated and truncated, of the types that the real code would return."""
        flags = env in self.terminated, env in self.truncated
        if env not in self.raw_flags:
            return flags
        pairs = zip(self.raw_flags[env], flags, strict=True)
        terminated, truncated = (raw if _is_set(raw) == flag else flag for raw, flag in pairs)
        return terminated, truncated

    def results(self) -> list[StepResult]:
        """The step of each env, as its real `step` would have returned it."""
        ids, columns = self.ids, self.info_columns
        infos = [*map(dict.copy, repeat(columns, len(ids)))]
        for key, column in columns.items():  # Twice as quick as making each dict from its row.
            any(map(setitem, infos, repeat(key), column))
        if self.infos:
            infos = [*map(self.infos.get, ids, infos)]
        terminated: Iterable[Any] = repeat(False)
        truncated = terminated
        if ids and (self.terminated or self.truncated or self.raw_flags):
            terminated, truncated = zip(*map(self.flags, ids), strict=True)
        return [*zip(self.observations, self.rewards, terminated, truncated, infos)]  # noqa: B905

    def accept(self, results: dict[int, StepResult]) -> None:
        """Fill in what real code has returned. An env that has no result has an error."""
        observations, rewards, infos, errors = [], [], self.infos, self.errors
        for env in self.ids:
            observation = reward = None
            try:
                if env not in errors:
                    observation, reward, terminated, truncated, infos[env] = results[env]
                    if terminated is not False or truncated is not False:
                        self._accept_flags(env, terminated, truncated)
            except Exception as error:
                errors[env] = error
            observations.append(observation)
            rewards.append(reward)
        self.observations, self.rewards = observations, rewards
        if errors:
            self.drop_failed()

    def _accept_flags(self, env: int, terminated: Any, truncated: Any) -> None:
        if type(terminated) is not bool or type(truncated) is not bool:
            self.raw_flags[env] = terminated, truncated
        for flag, ended in ((terminated, self.terminated), (truncated, self.truncated)):
            if _is_set(flag):
                ended.add(env)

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
        """Remove envs before the step. It must be quick: with cheap envs, most steps reset one."""
        ids, kept = self.ids, bytearray(b"\1") * len(self.ids)
        for env in envs:
            kept[bisect_left(ids, env)] = False
        (rows,) = np.frombuffer(kept, bool).nonzero()
        self._index = index = rows + ids[0] if ids[-1] - ids[0] < len(ids) else np.take(ids, rows)
        self.ids, self.actions = index.tolist(), take(self.actions, rows)

    def drop_failed(self) -> None:
        """Remove the envs that have an entry in `errors`."""
        kept = [row for row, env in enumerate(self.ids) if env not in self.errors]
        self.ids, self._index = take(self.ids, kept), None
        self.actions = take(self.actions, kept)
        if self.observations is not None:  # Not copies: an env may return its very state.
            self.observations = [self.observations[row] for row in kept]
        self.rewards = take(self.rewards, kept)
        self.info_columns = {key: take(column, kept) for key, column in self.info_columns.items()}
        self.terminated.difference_update(self.errors)
        self.truncated.difference_update(self.errors)
        for env in self.errors:
            self.infos.pop(env, None)
            self.raw_flags.pop(env, None)


def _is_set(flag: Any) -> bool:
    """Whether a flag is set, or any in an array of flags, which a wrapper above may combine."""
    return bool(flag if type(flag) in (bool, np.bool_) else np.any(flag))


def take(column: Column, rows: Sequence[int] | ndarray) -> Column:
    """The given rows of a column, in the same form."""
    if type(column) is ndarray:
        return column.take(rows, 0)
    return None if column is None else [column[row] for row in rows]


def stacked(column: Column) -> ndarray | None:
    """A column as one array of numbers, or None if its rows would differ from the values."""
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
    """Rewards as an array of float64, or None unless all are Python's floats or float64."""
    if type(column) is ndarray:
        return column if column.dtype == np.float64 and column.ndim == 1 else None
    return np.array(column, np.float64) if _FLOATS.issuperset(map(type, column)) else None
