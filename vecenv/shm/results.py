"""The parent's side of the result arrays."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from vecenv.pickling import Sealed, unseal
from vecenv.shm.buffers import HOME, Buffers
from vecenv.shm.records import InfoReader, Infos
from vecenv.shm.writer import LooseResults


class Final(NamedTuple):
    """The ending steps of the envs that were reset within the same step."""

    rows: np.ndarray
    observations: list[Any]
    infos: Infos


class Results(NamedTuple):
    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: Infos
    final: Final | None


class ResultReader:
    """Copies results out, or lends the caller a whole bank of large observations.

    Workers write to a lent bank again only once every view of it has been dropped. While the
    caller holds them all, results go to the home bank and are copied.
    """

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._tree = buffers.tree
        memory = buffers.dense.memory
        self._rewards = buffers.rewards.view(memory)
        self._terminated = buffers.terminated.view(memory)
        self._truncated = buffers.truncated.view(memory)
        self._infos = InfoReader(buffers.infos, memory, buffers.sparse.memory)
        self._final_infos = InfoReader(buffers.final_infos, memory, buffers.sparse.memory)
        self._home = buffers.views(buffers.banks[HOME])
        self._final = buffers.views(buffers.final_bank)
        self._final_is_loose = buffers.final_is_loose.view(memory)
        self._backup = buffers.views(buffers.backup_bank)
        self._backup_ended = buffers.backup_ended.view(memory)
        self._loans: dict[int, weakref.ref | None] = dict.fromkeys(range(1, len(buffers.banks)))
        self.lends = bool(self._loans)
        self._simple = self._tree.is_leaf and not (
            self._tree.opaque or buffers.same_step or buffers.plan.keep_backup
        )
        self._final_observations: dict[int, Sealed] = {}
        self.opaque: dict[int, Sealed] = {}

    def absorb(self, loose: LooseResults) -> None:
        self.opaque.update(loose.observations)
        self._final_observations.update(loose.final_observations)
        self._infos.loose.update(loose.infos)
        self._final_infos.loose.update(loose.final_infos)
        for schema in loose.schemas:
            self._infos.learn(schema)
        for schema in loose.final_schemas:
            self._final_infos.learn(schema)

    def free_bank(self) -> int:
        for bank, loan in self._loans.items():
            if loan is None or loan() is None:
                return bank
        return HOME

    def retire_lent_banks(self) -> None:
        """Never reuse the banks now on loan: a forked process has views that we cannot count."""
        self._loans = {
            bank: loan for bank, loan in self._loans.items() if loan is None or loan() is None
        }

    def read(self, envs: np.ndarray | None, bank: int, copy: bool) -> Results:
        """The results of these envs, or of all. Reading twice gives the same twice."""
        if self._simple and envs is None and bank == HOME:
            # What the rest of this method comes to for most envs, in a third of the time.
            observations = self._home[0]
            fields = (
                observations.copy() if copy else observations,
                self._rewards.copy(),
                self._terminated.copy(),
                self._truncated.copy(),
                self._infos.read(None),
                None,
            )
            return tuple.__new__(Results, fields)
        if envs is not None:
            arrays = [array.take(envs, 0) for array in self._home]
            rewards = self._rewards[envs]
            terminated, truncated = self._terminated[envs], self._truncated[envs]
        else:
            if bank != HOME:
                arrays = self._lend(bank)
            else:
                arrays = [array.copy() for array in self._home] if copy else self._home
            rewards = self._rewards.copy()
            terminated, truncated = self._terminated.copy(), self._truncated.copy()
        if self._buffers.plan.keep_backup:
            rows: Any = ... if envs is None else envs
            for backup, array in zip(self._backup, arrays, strict=True):
                backup[rows] = array
            self._backup_ended[rows] = terminated | truncated
        return Results(
            self._tree.join(arrays, self._opaque_batches(envs) if self._tree.opaque else ()),
            rewards,
            terminated,
            truncated,
            self._infos.read(envs),
            self._read_final(envs, terminated | truncated) if self._buffers.same_step else None,
        )

    def _lend(self, bank: int) -> list[np.ndarray]:
        # Every view that NumPy makes of these arrays keeps `root` alive.
        root = np.frombuffer(self._buffers.dense.memory.data, np.uint8)
        if bank in self._loans:
            self._loans[bank] = weakref.ref(root)
        return [
            np.ndarray(shape, dtype, root, at) for at, shape, dtype in self._buffers.banks[bank]
        ]

    def _opaque_batches(self, envs: np.ndarray | None) -> list[Any]:
        leaves = self._tree.opaque
        rows = [
            unseal(self.opaque[env]) if env in self.opaque else [None] * len(leaves)
            for env in (range(len(self._rewards)) if envs is None else envs.tolist())
        ]
        columns = zip(*rows, strict=True)
        return [_batch(leaf.space, column) for leaf, column in zip(leaves, columns, strict=True)]

    def _read_final(self, envs: np.ndarray | None, ended: np.ndarray) -> Final | None:
        (rows,) = ended.nonzero()
        if not len(rows):
            return None
        chosen = rows if envs is None else envs[rows]
        observations = [
            unseal(self._final_observations[env])
            if self._final_is_loose[env]
            else self._tree.join([array[env, ...].copy() for array in self._final], ())
            for env in chosen.tolist()
        ]
        return Final(rows, observations, self._final_infos.read(chosen))


def _batch(space: spaces.Space, items: tuple[Any, ...]) -> Any:
    if concatenate.dispatch(type(space)) is concatenate.dispatch(spaces.Space):
        return items
    out: Any = create_empty_array(space, len(items))  # The space has a batched form of its own.
    return concatenate(space, items, out)
