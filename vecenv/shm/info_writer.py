"""A worker's side of the info records: finds each info's schema, and packs its values."""

import enum
import itertools
import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv.errors import InvalidResult
from vecenv.pickling import Sealed
from vecenv.shm.records import EMPTY, OVERFLOW, Field, InfoTable, Schema, record_columns
from vecenv.shm.segment import Segment
from vecenv.shm.widths import WORD, WORD_FORMAT

_MAX_SCHEMAS = 256  # An env may invent keys for ever.

_CODES: dict[type, str] = {
    **{bool: "?", int: "q", float: "d", np.bool_: "?"},
    **{np.float16: "e", np.float32: "f", np.float64: "d"},
    **{np.int8: "b", np.int16: "h", np.int32: "i", np.int64: "q"},
    **{np.uint8: "B", np.uint16: "H", np.uint32: "I", np.uint64: "Q"},
}

_chain = itertools.chain.from_iterable


class _Packer(NamedTuple):
    pack_into: Callable[..., None]
    offset: int
    stride: int
    id: int
    schema: Schema


class InfoWriter:
    """A worker's side of a table. `overflow` and `schemas` wait here for the next reply."""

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
        self.overflow: dict[int, Sealed] = {}
        self.schemas: dict[int, Sealed] = {}
        self.used = any(self.ids[envs.start : envs.stop])
        """False while all these envs' rows say EMPTY, so that an empty info needs no write."""
        self.flat = False
        """Whether the last info was a flat dict of scalars, as `write_all` requires."""
        self._whole: tuple[list, list, Callable[..., None], int, bytes] | None = None
        self._id_bytes = self.id_array[envs.start : envs.stop].view(np.uint8).data
        self._table, self._sparse, self._envs, self._seal = table, sparse, envs, seal
        self._buffer = sparse.memory.data
        self._packers: dict[tuple, _Packer | None] = {}

    def write(self, env: int, info: Any) -> None:
        """Store one env's info as a record, or else pickle it for the next reply."""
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
            self.overflow[env] = self._seal(info)
        except Exception as error:
            raise InvalidResult(f"info with keys {list(info)} cannot be pickled: {error}") from None
        self.ids[env] = OVERFLOW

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
        self, envs: Sequence[int], rows: Any, columns: dict[str, Any], cache: dict, form: Any
    ) -> None:
        """Write infos that come as one array a key. `form` stands for their keys and dtypes."""
        if form not in cache:
            sample = {key: item_of(column, 0) for key, column in columns.items()}
            packer = self._packer(_flatten(sample, []), sample)
            region = packer and self._table.region(packer.id)
            cache[form] = packer and region and (
                packer.id, record_columns(packer.schema, region, self._sparse.memory)
            )  # fmt: skip
        if cache[form] is None:
            for k, env in enumerate(envs):
                self.write(env, {key: item_of(column, k) for key, column in columns.items()})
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
        region = self._table.region(schema.id)
        if region is None:
            return None
        try:
            self._sparse.reserve_rows(region, self._envs)
            self.schemas[schema.id] = self._seal(schema)
        except Exception:  # No room, or an enum that cannot be pickled.
            return None
        codes = [
            f"{schema.record[k].itemsize}s" if f.kind is np.ndarray else _CODES.get(f.kind, "q")
            for k, f in enumerate(fields)
        ]
        packer = struct.Struct("=" + "".join(codes))
        return _Packer(packer.pack_into, region.offset, region.shape[1], schema.id, schema)


def item_of(column: np.ndarray | list, row: int) -> Any:
    """One env's value in a column of infos, of a type that is batched into the same column."""
    # Gymnasium batches Python's bools as bools, and NumPy's as objects.
    is_flags = isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype == bool
    return bool(column[row]) if is_flags else column[row]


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
