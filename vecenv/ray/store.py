"""Keeps each env's latest result as its node sent it, and puts batches together from those."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from vecenv.pickling import dumps
from vecenv.ray.messages import Parcel
from vecenv.shm.records import Group, Infos, Opener, Schema
from vecenv.shm.results import Final, LastGood, Results, batch_of
from vecenv.shm.spaces import SpaceTree


class _Part(NamedTuple):
    parcel: Parcel
    rows: np.ndarray
    """Those of the parcel that are wanted."""
    places: np.ndarray
    """Where they go in the batch."""


class Store:
    """What it returns is writable, and a caller's writes never reach the last good observations."""

    def __init__(self, space: Space, num_envs: int, copy: bool, open_part: Opener) -> None:
        self._open = open_part
        self._tree = SpaceTree(space)
        self._schemas: dict[Any, Schema] = {}
        self._parcels: dict[int, Parcel] = {}
        self._numbers = np.zeros(num_envs, np.int64)
        """The parcel that has each env's result, or 0."""
        self._rows = np.zeros(num_envs, np.intp)
        self._count = 0
        self._reused = None if copy else self._blank(num_envs, np.empty)

    def _blank(self, size: int, make: Any) -> list[np.ndarray]:
        return [make((size, *leaf.shape), leaf.dtype) for leaf in self._tree.arrays]

    def put(self, parcel: Parcel, schemas: list[Schema]) -> None:
        for schema in schemas:
            self._schemas.setdefault(schema.id, schema)
        self._count += 1
        self._parcels[self._count] = parcel
        self._numbers[parcel.envs] = self._count
        self._rows[parcel.envs] = np.arange(len(parcel.envs))
        for number in self._parcels.keys() - set(self._numbers.tolist()):
            del self._parcels[number]

    def _parts(self, envs: np.ndarray) -> list[_Part]:
        numbers, rows, parts = self._numbers[envs], self._rows[envs], []
        for number in set(numbers.tolist()) - {0}:
            (places,) = (numbers == number).nonzero()
            parts.append(_Part(self._parcels[number], rows[places], places))
        return parts

    def read(self, envs: np.ndarray) -> Results:
        size, parts = len(envs), self._parts(envs)
        arrays = self._reused or self._blank(size, np.empty)
        self._fill(arrays, parts)
        rewards, terminated, truncated = np.empty(size), np.empty(size, bool), np.empty(size, bool)
        placed = []
        for parcel, rows, places in parts:
            rewards[places] = parcel.rewards[rows]
            terminated[places], truncated[places] = parcel.terminated[rows], parcel.truncated[rows]
            goals = np.full(len(parcel.envs), -1)
            goals[rows] = places
            placed.append((parcel, goals))
        opaque = []
        if leaves := self._tree.opaque:
            values = [self._opaque(env) or [None] * len(leaves) for env in envs.tolist()]
            columns = zip(leaves, zip(*values, strict=True), strict=True)
            opaque = [batch_of(leaf.space, column) for leaf, column in columns]
        infos = self._infos(envs, [(parcel.infos, goals) for parcel, goals in placed])
        observations = self._tree.join(arrays, opaque)
        return Results(
            observations, rewards, terminated, truncated, infos, self._final(envs, placed)
        )

    def _fill(self, arrays: list[np.ndarray], parts: list[_Part]) -> None:
        for parcel, rows, places in parts:
            source, goal = _as_slice(rows), _as_slice(places)
            for leaf, array in zip(self._tree.arrays, arrays, strict=True):
                array[goal] = parcel.arrays[leaf.path][source]

    def _opaque(self, env: int) -> list[Any] | None:
        parcel = self._parcels.get(self._numbers.item(env))
        if parcel is None or env not in parcel.opaque:
            return None
        if (leaves := self._open(env, "The observation", parcel.opaque[env])) is None:
            return None
        by_path = dict(zip(parcel.opaque_paths, leaves, strict=True))
        return [by_path[leaf.path] for leaf in self._tree.opaque]

    def _infos(self, envs: np.ndarray, sources: list[tuple[Infos, np.ndarray]]) -> Infos:
        """Each source comes with the place in the batch of each of its rows, or -1."""
        pieces: dict[Any, list[list[np.ndarray]]] = {}
        sealed: dict[int, Any] = {}
        for infos, goals in sources:
            for schema_id, rows, columns in infos.groups:
                places = goals if rows is None else goals[rows]
                pieces.setdefault(schema_id, []).append([places, *columns])
            sealed.update({goals.item(row): info for row, info in infos.loose.items()})
        sealed.pop(-1, None)
        loose = {k: self._open(envs.item(k), "The info", info) or {} for k, info in sealed.items()}
        size = len(envs)
        groups = {}
        for schema_id, own in pieces.items():
            places, *columns = map(np.concatenate, zip(*own, strict=True)) if own[1:] else own[0]
            order = places.argsort()[np.count_nonzero(places < 0) :]
            if len(order):
                rows = None if len(order) == size else places[order]
                group = Group(self._schemas[schema_id], rows, [c[order] for c in columns])
                groups[places.item(order[0])] = group
        # By first row, since that decides the order of the keys.
        return Infos(size, [groups[first] for first in sorted(groups)], loose)

    def _final(self, envs: np.ndarray, placed: list[tuple[Parcel, np.ndarray]]) -> Final | None:
        finals = [(p.final, goals[p.final.rows]) for p, goals in placed if p.final is not None]
        observations = {
            place: self._open(envs.item(place), "The final observation", observation)
            for final, goals in finals
            for place, observation in zip(goals.tolist(), final.observations, strict=True)
            if place >= 0
        }
        if not observations:
            return None
        rows = np.array(sorted(observations))
        sources = [(f.infos, np.where(at < 0, -1, rows.searchsorted(at))) for f, at in finals]
        infos = self._infos(envs[rows], sources)
        return Final(rows, [observations[row] for row in rows.tolist()], infos)

    def last_good(self, envs: range) -> LastGood:
        parts = self._parts(np.array(envs))
        arrays, ended = self._blank(len(envs), np.zeros), np.zeros(len(envs), bool)
        self._fill(arrays, parts)
        for parcel, rows, places in parts:
            ended[places] = (parcel.terminated | parcel.truncated)[rows]
        opaque: Any = {env: dumps(own) for env in envs if (own := self._opaque(env))}
        return LastGood(arrays, opaque, ended)


def _as_slice(rows: np.ndarray) -> slice | np.ndarray:
    """A slice, where the rows are one: it spares large observations a second copy."""
    first = rows.item(0)
    run = range(first, first + len(rows))
    return slice(run.start, run.stop) if rows.tolist() == list(run) else rows
