"""Formats infos: batched as Gymnasium does it, or as one dict per env."""

import contextlib
import enum
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv.shm.records import Field, Group, Infos
from vecenv.shm.results import Results


def vector_info(results: Results) -> dict[str, Any]:
    """The info of a Gymnasium vector env's step, with `final_obs` and `final_info` if any ended."""
    _, _, _, _, infos, final = results
    info = batched(infos)
    if final is None:
        return info
    rows = final.rows.tolist()
    mask = _mask(infos.size, final.rows)
    ending = {
        "final_obs": _objects(infos.size, rows, final.observations),
        "_final_obs": mask,
        "final_info": batched(spread(final.infos, final.rows, infos.size)),
        "_final_info": mask.copy(),
    }
    if not info:
        return ending
    # Keys stand in the order in which a loop over the envs would meet them.
    earlier = {key for key in info if f"_{key}" in info and _any(info[f"_{key}"], rows[0])}
    earlier |= {f"_{key}" for key in earlier}
    return {**{key: info[key] for key in info if key in earlier}, **ending, **info, **ending}


def bare_columns(infos: Infos) -> dict[str, Any]:
    """Like `batched`, but where all envs have one flat info: no masks, and no object arrays."""
    if len(infos.groups) == 1:
        schema, rows, columns = infos.groups[0]
        if rows is None and schema.names:
            return dict(zip(schema.names, columns))  # noqa: B905
    return batched(infos)


def _any(mask: Any, stop: int) -> bool:
    return isinstance(mask, np.ndarray) and mask.dtype == bool and bool(mask[:stop].any())


def spread(infos: Infos, rows: np.ndarray, size: int) -> Infos:
    """Put a batch of infos at these rows of a larger one."""
    groups = [
        Group(schema, rows if own is None else rows[own], columns)
        for schema, own, columns in infos.groups
    ]
    return Infos(size, groups, {rows.item(row): info for row, info in infos.overflow.items()})


def per_env(infos: Infos) -> list[dict]:
    """Each env's info as it returned it."""
    dicts: list[dict] = [{} for _ in range(infos.size)]
    for schema, rows, columns in infos.groups:
        parents: dict[tuple[str, ...], list[Any]] = {
            (): dicts if rows is None else [dicts[row] for row in rows.tolist()]
        }
        for field, column in zip(schema.fields, columns, strict=True):
            values = _values(field, column)
            for parent, value in zip(parents[field.path[:-1]], values, strict=True):
                parent[field.path[-1]] = value
            parents[field.path] = values
    for row, info in infos.overflow.items():
        dicts[row] = info
    return dicts


def _values(field: Field, column: np.ndarray) -> list[Any]:
    kind = field.kind
    if kind is dict:
        return [{} for _ in column]
    if kind is np.ndarray:
        return [column[row, ...] for row in range(len(column))]
    if issubclass(kind, enum.Enum):
        return [*map(kind, column.tolist())]
    return list(column) if issubclass(kind, np.generic) else column.tolist()


def batched(infos: Infos) -> dict[str, Any]:
    """One array per key, each followed by its mask, `_key`."""
    size, groups, overflow = infos
    if not (groups or overflow):
        return {}
    if len(groups) == 1:
        schema, rows, columns = groups[0]
        if rows is None and schema.keys:  # Most often, every env has the same flat info.
            info, full = {}, _full_mask(size).copy
            for (key, mask_key), objects, column in zip(schema.keys, schema.objects, columns):  # noqa: B905
                info[key] = column if objects is None else objects(column)
                info[mask_key] = full()
            return info
    if not overflow and (by_column := _batch_columns(infos)) is not None:
        return by_column
    return _batch_values(size, list(enumerate(per_env(infos))))


def _batch_columns(infos: Infos) -> dict[str, Any] | None:
    """Batch a column at a time, or give None if envs disagree on a key's type."""
    size = infos.size
    info: dict[str, Any] = {}
    nodes: dict[tuple[str, ...], dict[str, Any]] = {(): info}
    for schema, rows, columns in infos.groups:
        mask = _mask(size, rows)
        for field, objects, column in zip(schema.fields, schema.objects, columns, strict=True):
            path, kind, _, _ = field
            node, key = nodes[path[:-1]] if len(path) > 1 else info, path[-1]
            if key.startswith("_"):
                return None
            if objects is not None:
                column = objects(column)
            if key in node:
                array = node[key]
                if (kind is dict) != (type(array) is dict):
                    return None
                if kind is not dict:
                    if array.dtype != column.dtype or array.shape[1:] != column.shape[1:]:
                        return None
                    array[rows] = column
                node["_" + key] |= mask
                continue
            if kind is dict:
                node[key] = nodes[path] = {}
            elif rows is None:
                node[key] = column
            else:
                make = np.empty if column.dtype == object else np.zeros  # Empty holds None.
                node[key] = make((size, *column.shape[1:]), column.dtype)
                node[key][rows] = column
            node["_" + key] = mask.copy()
    return info


def _batch_values(size: int, infos: list[tuple[int, dict]]) -> dict[str, Any]:
    found: dict[Any, list[tuple[int, Any]]] = {}
    for row, env_info in infos:
        for key, value in env_info.items():
            found.setdefault(key, []).append((row, value))
    info: dict[str, Any] = {}
    for key, pairs in found.items():
        rows, values = [row for row, _ in pairs], [value for _, value in pairs]
        if key == "final_obs":
            info[key] = _objects(size, rows, values)
        elif all(isinstance(value, dict) for value in values):
            info[key] = _batch_values(size, pairs)
        else:
            info[key] = _array(size, rows, values)
        if f"_{key}" not in found:  # An env's own `_key` outranks the mask.
            info[f"_{key}"] = _mask(size, rows)
    return info


def _array(size: int, rows: list[int], values: list[Any]) -> np.ndarray:
    """Gymnasium's container, chosen by the first value, unless that would lose a later one."""
    first = values[0]
    if type(first) in (int, float, bool) or isinstance(first, np.number | np.ndarray):
        with contextlib.suppress(ValueError, TypeError):  # Ragged, or of unrelated types.
            arrays = [np.asarray(value) for value in values]
            dtypes = list(dict.fromkeys(array.dtype for array in arrays))
            scalar_object = dtypes[0].kind == "O" and not isinstance(first, np.ndarray)
            if not scalar_object and all(array.shape == arrays[0].shape for array in arrays):
                for dtype in (dtypes[0], np.result_type(*dtypes)):
                    if all(_holds(dtype, array) for array in arrays):
                        container = np.zeros((size, *arrays[0].shape), dtype)
                        container[rows] = np.stack([array.astype(dtype) for array in arrays])
                        return container
    return _objects(size, rows, values)


def _holds(dtype: np.dtype, array: np.ndarray) -> bool:
    if array.dtype == dtype:
        return True
    if dtype.kind == array.dtype.kind and dtype.kind in "SU":
        return bool((array.astype(dtype) == array).all())
    if dtype.kind not in "biufc" or array.dtype.kind not in (
        "biufc" if dtype.kind == "c" else "biuf"
    ):
        return False
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    # Python compares an int with a float exactly; NumPy would round the int first.
    pairs = zip(cast.ravel().tolist(), array.ravel().tolist(), strict=True)
    return all(a == b or (a != a and b != b) for a, b in pairs)


def _objects(size: int, rows: Sequence[int], values: Sequence[Any]) -> np.ndarray:
    array = np.empty(size, object)
    for row, value in zip(rows, values, strict=True):
        array[row] = value
    return array


@functools.lru_cache(16)
def _full_mask(size: int) -> np.ndarray:
    return np.ones(size, bool)


def _mask(size: int, rows: Any) -> np.ndarray:
    mask = np.zeros(size, bool)
    mask[... if rows is None else rows] = True
    return mask
