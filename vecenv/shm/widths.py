"""The width of every index that is stored, declared once and checked against the real sizes."""

from typing import Any, Final

import numpy as np

ENV_ID: Final = np.dtype(np.int32)
"""An env's index, in `info["env_id"]` and in a worker's note of what it is running."""

WORD: Final = np.dtype(np.int64)
"""Counts, byte offsets, tickets and sequence numbers. At 10**9 a second one lasts 292 years."""
WORD_FORMAT: Final = "q"

TAG: Final = np.dtype(np.uint8)
"""Says what an action slot holds."""


def check_fits(what: str, size: int, width: np.dtype) -> None:
    limit = np.iinfo(width).max
    if size > limit:
        raise ValueError(f"{what} is {size:,}, but vecenv's {width} index ends at {limit:,}.")


def checked_ids(ids: Any, num_envs: int) -> np.ndarray:
    """Turn a caller's env ids into an index array, checking them before they are narrowed."""
    if isinstance(ids, range):
        ids = ids[: num_envs + 1]  # If it is longer, one of these is out of range.
    try:
        array = np.asarray(ids)
    except ValueError:  # Ragged.
        array = np.asarray(ids, object)
    if array.dtype.kind == "f" and isinstance(ids, list | tuple):
        array = np.asarray(ids, object)  # Integers that no one dtype holds become floats.
    if array.ndim == 0:
        array = array.reshape(1)
    too_wide = array.dtype == object and all(type(item) is int for item in array.flat)
    if array.ndim != 1 or not (array.dtype.kind in "iu" or too_wide or array.size == 0):
        raise TypeError(
            f"env_id must be an integer or a flat sequence of integers, "
            f"not {array.dtype} of shape {array.shape}."
        )
    # Sorting a few Python ints is quicker than NumPy's min, max and unique.
    ordered = sorted(array.tolist())
    if ordered and (ordered[0] < 0 or ordered[-1] >= num_envs):
        wrong = ordered[0] if ordered[0] < 0 else ordered[-1]
        raise ValueError(f"env_id {wrong} is out of range: ids run from 0 to {num_envs - 1}.")
    if len(set(ordered)) != len(ordered):
        twice = next(a for a, b in zip(ordered, ordered[1:], strict=False) if a == b)  # noqa: RUF007
        raise ValueError(f"env_id names env {twice} more than once.")
    return array.astype(np.intp)
