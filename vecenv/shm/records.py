"""Numeric infos as records in shared memory, with no declaration by the user.

The keys and types of an info are its schema. A worker describes each schema to the parent once,
and from then on stores only its id and the packed values. The id is a hash of the description, so
workers agree on it without talking, and the parent reads a key for all envs as one column.
"""

import bisect
import enum
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vecenv.pickling import Sealed
from vecenv.shm.segment import Layout, Region
from vecenv.shm.widths import WORD

EMPTY, OVERFLOW = 0, 1  # In place of a schema's id: no info, or one that took the side channel.

# Each stride has a table. Only the rows in use are backed by memory.
_STRIDES = (32, 96, 256, 1024, 4096, 16384, 65536, 262144)
_MAX_TABLE_BYTES = 128 << 20

UnpicklePart = Callable[[int, str, Sealed], Any]
"""Unpickles a named part of an env's result. If that fails, it blames the env and gives None."""

_new = tuple.__new__  # Builds a NamedTuple without its constructor, which is Python.


class Field(NamedTuple):
    path: tuple[str, ...]
    kind: type
    """A scalar type, an IntEnum, ndarray, or dict (followed by its fields)."""
    dtype: np.dtype
    shape: tuple[int, ...]


class Schema:
    """The keys and types of an info, and the layout of its record."""

    def __init__(self, fields: list[Field]) -> None:
        self.fields = fields
        self.record = np.dtype([(f"f{k}", f.dtype, f.shape) for k, f in enumerate(fields)])
        described = [
            (*field, field.kind.__module__, list(getattr(field.kind, "__members__", ())))
            for field in fields
        ]
        digest = hashlib.blake2b(repr(described).encode(), digest_size=WORD.itemsize).digest()
        simple = all(
            len(f.path) == 1 and f.kind is not dict and f.path[0][:1] != "_" for f in fields
        )
        self.keys = [(f.path[0], "_" + f.path[0]) for f in fields] if simple else None
        """Each field's key and the key of its mask, or None if the info is nested."""
        self.names = [key for key, _ in self.keys or ()]
        table = bisect.bisect_left(_STRIDES, self.record.itemsize)
        self.id = (int.from_bytes(digest, "little") >> 4 | 1) << 3 | table
        """Its last three bits say in which table its records lie."""

    @functools.cached_property
    def objects(self) -> list[Callable[[np.ndarray], np.ndarray] | None]:
        """For each field that Gymnasium batches as objects, what turns its column into them."""
        return [_boxer(field.kind) for field in self.fields]


def _boxer(kind: type) -> Callable[[np.ndarray], np.ndarray] | None:
    if kind is not np.bool_ and not issubclass(kind, enum.IntEnum):
        return None
    box = functools.lru_cache(1024)(kind)
    return lambda column: np.fromiter(map(box, column.tolist()), object, len(column))


class Group(NamedTuple):
    """The infos in a batch that share a schema."""

    schema: Schema
    rows: np.ndarray | None
    """Their places in the batch, ascending, or None for all of them."""
    columns: list[np.ndarray]


class Infos(NamedTuple):
    """A batch of infos, without loss. `vecenv.fronts.infos` formats it."""

    size: int
    groups: list[Group]
    overflow: dict[int, dict]


class InfoTable:
    """Where one info per env lies. `layout` is reserved at the start, `sparse` as it is used."""

    def __init__(self, num_envs: int, layout: Layout, sparse: Layout) -> None:
        self.ids = layout.add((num_envs,), WORD)
        self._tables = [
            sparse.add((num_envs, stride), np.uint8)
            for stride in _STRIDES
            if stride <= 256 or num_envs * stride <= _MAX_TABLE_BYTES
        ]

    def region(self, schema_id: int) -> Region | None:
        return self._tables[schema_id & 7] if schema_id & 7 < len(self._tables) else None


def record_columns(schema: Schema, region: Region, memory: np.ndarray) -> list[np.ndarray]:
    records = np.ndarray(region.shape[:1], schema.record, memory, region.offset, region.shape[1:])
    return [records[name] for name in schema.record.names or ()]


class InfoReader:
    """The parent's side of a table."""

    def __init__(
        self, table: InfoTable, memory: np.ndarray, sparse: np.ndarray, unpickle_part: UnpicklePart,
        overflow: dict[int, Sealed], schemas: dict[int, Sealed],
    ) -> None:  # fmt: skip
        self._loose, self._schemas = overflow, schemas
        self._table, self._sparse, self._unpickle = table, sparse, unpickle_part
        self._ids = table.ids.view(memory)
        self._none = Infos(len(self._ids), [], {})
        self._zeros = bytes(self._ids.nbytes)
        self._known: dict[int, tuple[Schema, list[np.ndarray]]] = {}
        self._alike: tuple[bytes | None, Any, Any] = None, None, None
        """The latest batch of ids that all named one schema, that schema, and its columns."""

    def read(self, envs: np.ndarray | None) -> Infos:
        """Copy out the infos of these envs, or of all."""
        ids = self._ids if envs is None else self._ids[envs]
        packed = ids.tobytes()
        if packed == self._zeros:
            return self._none
        size = len(ids)
        changed = packed != self._alike[0]
        if changed and packed == packed[: WORD.itemsize] * size and ids.item(0) in self._known:
            self._alike = packed, *self._known[ids.item(0)]
        if packed == self._alike[0]:
            _, schema, views = self._alike
            columns = [*map(np.ndarray.copy, views)] if envs is None else [v[envs] for v in views]
            return _new(Infos, (size, [_new(Group, (schema, None, columns))], {}))
        infos = Infos(size, [], {})
        if packed == self._zeros[: len(packed)]:
            return infos
        for schema_id in dict.fromkeys(ids.tolist()):
            if schema_id == EMPTY:
                continue
            (rows,) = (ids == schema_id).nonzero()
            chosen = rows if envs is None else envs[rows]
            if schema_id == OVERFLOW:
                for row, env in zip(rows.tolist(), chosen.tolist(), strict=True):
                    infos.overflow[row] = self._unpickle(env, "The info", self._loose[env]) or {}
            elif schema_id in self._known or self._learn(schema_id, chosen.item(0)):
                schema, views = self._known[schema_id]
                infos.groups.append(Group(schema, rows, [view[chosen] for view in views]))
        return infos

    def _learn(self, schema_id: int, env: int) -> bool:
        schema = self._unpickle(env, "The info", self._schemas[schema_id])
        if schema is None:
            return False
        region = self._table.region(schema_id)
        assert region is not None
        self._known[schema_id] = schema, record_columns(schema, region, self._sparse)
        return True
