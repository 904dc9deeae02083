"""Numeric infos as records in shared memory, with no declaration by the user.

The keys and types of an info are its schema. A worker describes each schema to the parent once,
and from then on stores only its id and the packed values. The id is a hash of the description, so
workers agree on it without talking, and the parent reads a key for all envs as one column.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import itertools
import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv.errors import InvalidResult
from vecenv.pickling import Sealed, unseal
from vecenv.shm.segment import Layout, Region, Segment
from vecenv.shm.widths import WORD, WORD_FORMAT

EMPTY, LOOSE = 0, 1  # In place of a schema's id: no info, or one that took the side channel.

# Each stride has a table. Only the rows in use are backed by memory.
_STRIDES = (256, 1024, 4096, 16384, 65536, 262144)
_MAX_TABLE_BYTES = 128 << 20
_MAX_SCHEMAS = 256  # An env may invent keys for ever.

_CODES: dict[type, str] = {
    **{bool: "?", int: "q", float: "d", np.bool_: "?"},
    **{np.float16: "e", np.float32: "f", np.float64: "d"},
    **{np.int8: "b", np.int16: "h", np.int32: "i", np.int64: "q"},
    **{np.uint8: "B", np.uint16: "H", np.uint32: "I", np.uint64: "Q"},
}

_chain = itertools.chain.from_iterable
_new = tuple.__new__  # Builds a NamedTuple without its constructor, which is Python.


class Field(NamedTuple):
    path: tuple[str, ...]
    kind: type
    """A scalar type, an IntEnum, ndarray, or dict (followed by its fields)."""
    dtype: np.dtype
    shape: tuple[int, ...]


class Schema:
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
        """If it is flat: each field's key, and the key of its mask."""
        self.id = (int.from_bytes(digest, "little") >> 1) | 2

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
    """A batch of infos, without loss. `vecenv.infos` formats it."""

    size: int
    groups: list[Group]
    loose: dict[int, dict]


class InfoTable:
    """Where one info per env lies. `layout` is reserved at the start, `sparse` as it is used."""

    def __init__(self, num_envs: int, layout: Layout, sparse: Layout) -> None:
        self.ids = layout.add((num_envs,), WORD)
        self._tables = [
            sparse.add((num_envs, stride), np.uint8)
            for stride in _STRIDES
            if stride == _STRIDES[0] or num_envs * stride <= _MAX_TABLE_BYTES
        ]

    def region(self, schema: Schema) -> Region | None:
        return next((t for t in self._tables if t.shape[1] >= schema.record.itemsize), None)


def record_columns(schema: Schema, region: Region, memory: np.ndarray) -> list[np.ndarray]:
    records = np.ndarray(region.shape[:1], schema.record, memory, region.offset, region.shape[1:])
    return [records[name] for name in schema.record.names or ()]


class _Packer(NamedTuple):
    pack_into: Callable[..., None]
    offset: int
    stride: int
    id: int
    schema: Schema


class InfoWriter:
    """A worker's side of a table. `loose` and `schemas` wait here for the next reply."""

    def __init__(
        self,
        table: InfoTable,
        memory: np.ndarray,
        sparse: Segment,
        envs: range,
        seal: Callable[[Any], Sealed],
    ) -> None:
        self.id_array = table.ids.view(memory)
        self.ids = self.id_array.view(np.uint8).data.cast(WORD_FORMAT)
        self.loose: dict[int, Sealed] = {}
        self.schemas: list[Schema] = []
        self.used = any(self.ids[envs.start : envs.stop])
        """False while all these envs' rows say EMPTY, so that an empty info needs no write."""
        self.flat = False
        """Whether the last info was a flat dict of scalars, as those of `write_all` must be."""
        self._whole: tuple[list, list, Callable[..., None], int, bytes] | None = None
        self._id_bytes = self.id_array[envs.start : envs.stop].view(np.uint8).data
        self._table, self._sparse, self._envs, self._seal = table, sparse, envs, seal
        self._buffer = sparse.memory.data
        self._packers: dict[tuple, _Packer | None] = {}

    def write(self, env: int, info: Any) -> None:
        if type(info) is not dict and not isinstance(info, dict):
            raise InvalidResult(f"info must be a dict; found {info!r:.80}.")
        if not info:
            self.ids[env] = EMPTY
            return
        self.used = True
        values: Any = info.values()
        # For a flat dict of scalars, this equals the signature that _flatten gives.
        packer = self._packers.get((*info, *map(type, values)))
        self.flat = packer is not None
        if packer is None:
            values = []
            packer = self._packer(_flatten(info, values), info)
        if packer is not None:
            pack_into, offset, stride, schema_id, _ = packer
            try:
                pack_into(self._buffer, offset + env * stride, *values)
            except struct.error:
                pass  # An int of more than 64 bits.
            else:
                self.ids[env] = schema_id
                return
        try:
            self.loose[env] = self._seal(info)
        except Exception as error:
            raise InvalidResult(f"info with keys {list(info)} cannot be pickled: {error}") from None
        self.ids[env] = LOOSE

    def write_all(self, infos: Collection[dict]) -> bool:
        """Write an info for every env in one go, if all have the same keys and scalar types.

        Between two steps of a simulator the caches are cold, and `write` takes several times as
        long as it does in a loop.
        """
        if len(infos) != len(self._envs):
            return False
        values = [*_chain(map(dict.values, infos))]
        found = [*_chain(infos)], [*map(type, values)]
        if self._whole is None or found != self._whole[:2]:
            self._whole = self._plan_whole(next(iter(infos)))
            if self._whole is None or found != self._whole[:2]:
                return False
        _, _, pack_into, offset, ids = self._whole
        try:
            pack_into(self._buffer, offset, *values)
        except struct.error:
            return False
        self._id_bytes[:] = ids
        return True

    def write_columns(
        self, envs: Sequence[int], rows: Any, columns: dict[str, np.ndarray], cache: dict, form: Any
    ) -> None:
        """Write infos that come as one array a key. `form` stands for their keys and dtypes."""
        if form not in cache:
            sample = _row(columns, 0)
            packer = self._packer(_flatten(sample, []), sample)
            region = packer and self._table.region(packer.schema)
            cache[form] = packer and region and (
                packer.id, record_columns(packer.schema, region, self._sparse.memory)
            )  # fmt: skip
        if cache[form] is None:
            for k, env in enumerate(envs):
                self.write(env, _row(columns, k))
            return
        self.used = True
        self.id_array[rows], views = cache[form]
        for view, column in zip(views, columns.values()):  # noqa: B905
            view[rows] = column

    def _plan_whole(self, info: dict) -> tuple[list, list, Callable[..., None], int, bytes] | None:
        kinds, count = [*map(type, info.values())], len(self._envs)
        packer = self._packers.get((*info, *kinds))
        if packer is None:
            return None
        codes = "".join(_CODES.get(kind, "q") for kind in kinds)
        row = f"{codes}{packer.stride - struct.calcsize('=' + codes)}x"
        offset = packer.offset + self._envs.start * packer.stride
        ids = np.full(count, packer.id, WORD).tobytes()
        return (
            [*info] * count,
            kinds * count,
            struct.Struct("=" + row * count).pack_into,
            offset,
            ids,
        )

    def _packer(self, signature: tuple | None, info: dict) -> _Packer | None:
        if signature is None:
            return None
        if signature not in self._packers and len(self._packers) < _MAX_SCHEMAS:
            self._packers[signature] = self._new_packer(info)
        return self._packers.get(signature)

    def _new_packer(self, info: dict) -> _Packer | None:
        fields = _fields(info, ())
        if not all(type(f.path[-1]) is str and f.path[-1] != "final_obs" for f in fields):
            return None
        schema = Schema(fields)
        region = self._table.region(schema)
        if region is None:
            return None
        try:
            self._sparse.reserve_rows(region, self._envs)
        except OSError:
            return None
        self.schemas.append(schema)
        codes = [
            f"{schema.record[k].itemsize}s" if f.kind is np.ndarray else _CODES.get(f.kind, "q")
            for k, f in enumerate(fields)
        ]
        packer = struct.Struct("=" + "".join(codes))
        return _Packer(packer.pack_into, region.offset, region.shape[1], schema.id, schema)


def _row(columns: dict[str, np.ndarray], k: int) -> dict[str, Any]:
    # Gymnasium batches Python's bools as bools, and NumPy's as objects.
    return {
        key: column.item(k) if column.ndim == 1 and column.dtype == bool else column[k]
        for key, column in columns.items()
    }


def _flatten(info: dict, values: list[Any]) -> tuple | None:
    """Collect the values to pack, and return a key for their schema, or None if there is none."""
    kinds: list[Any] = []
    for value in info.values():
        kind = type(value)
        if kind in _CODES or isinstance(value, enum.IntEnum):
            kinds.append(kind)
            values.append(value)
        elif kind is np.ndarray and value.dtype.kind in "biufc":
            kinds.append((value.dtype, value.shape))
            values.append(value.tobytes())
        elif kind is dict:
            values.append(0)
            kinds.append(_flatten(value, values))
            if kinds[-1] is None:
                return None
        else:
            return None
    return (*info, *kinds)


def _fields(info: dict, path: tuple[str, ...]) -> list[Field]:
    fields = []
    for key, value in info.items():
        kind = type(value)
        if kind is np.ndarray:
            fields.append(Field((*path, key), kind, value.dtype, value.shape))
        else:
            fields.append(Field((*path, key), kind, np.dtype(kind if kind in _CODES else WORD), ()))
        if kind is dict:
            fields += _fields(value, (*path, key))
    return fields


class InfoReader:
    """The parent's side of a table."""

    def __init__(self, table: InfoTable, memory: np.ndarray, sparse: np.ndarray) -> None:
        self.loose: dict[int, Sealed] = {}
        self._table, self._sparse = table, sparse
        self._ids = table.ids.view(memory)
        self._none = Infos(len(self._ids), [], {})
        self._zeros = bytes(self._ids.nbytes)
        self._known: dict[int, tuple[Schema, list[np.ndarray]]] = {}

    def learn(self, schema: Schema) -> None:
        region = self._table.region(schema)
        assert region is not None
        self._known[schema.id] = schema, record_columns(schema, region, self._sparse)

    def read(self, envs: np.ndarray | None) -> Infos:
        """Copy out the infos of these envs, or of all."""
        ids = self._ids if envs is None else self._ids[envs]
        packed = ids.tobytes()
        if packed == self._zeros:
            return self._none
        size = len(ids)
        if packed == packed[: WORD.itemsize] * size and (only := ids.item(0)) != LOOSE:
            if only == EMPTY:
                return Infos(size, [], {})
            schema, views = self._known[only]
            columns = [*map(np.ndarray.copy, views)] if envs is None else [v[envs] for v in views]
            return _new(Infos, (size, [_new(Group, (schema, None, columns))], {}))
        infos = Infos(size, [], {})
        for schema_id in dict.fromkeys(ids.tolist()):
            if schema_id == EMPTY:
                continue
            (rows,) = (ids == schema_id).nonzero()
            chosen = rows if envs is None else envs[rows]
            if schema_id == LOOSE:
                for row, env in zip(rows.tolist(), chosen.tolist(), strict=True):
                    infos.loose[row] = unseal(self.loose[env])
            else:
                schema, views = self._known[schema_id]
                infos.groups.append(Group(schema, rows, [view[chosen] for view in views]))
        return infos
