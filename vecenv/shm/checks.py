"""Checks on what an env returned, so that storing it never changes it silently."""

from typing import Any

import numpy as np

from vecenv.errors import InvalidResult
from vecenv.shm.spaces import Leaf, from_tensor, same_but_for_unit_axes

_NUMBER_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.bool_})


def picked(leaf: Leaf, observation: Any) -> Any:
    """A leaf's part of an observation."""
    try:
        value = leaf.pick(observation)
    except (LookupError, TypeError):
        raise InvalidResult(
            f"{leaf.name('observation')} is missing: expected {leaf.space} there, and the "
            f"observation is {_describe(observation)}."
        ) from None
    if value is None and (leaf.dtype is not None or not _holds_none(leaf)):
        raise InvalidResult(f"{leaf.name('observation')} is None; expected {leaf.space}.")
    return value


def _holds_none(leaf: Leaf) -> bool:
    try:
        return bool(leaf.space.contains(None))
    except Exception:
        return False


def conformed(leaf: Leaf, value: Any) -> np.ndarray:
    """The value as an array of the leaf's shape, which the leaf's dtype can hold."""
    assert leaf.dtype is not None
    array = _numbers(value)
    if array is None or not (
        array.shape == leaf.shape or same_but_for_unit_axes(array.shape, leaf.shape)
    ):
        raise InvalidResult(
            f"{leaf.name('observation')} must be numbers of shape {leaf.shape}; "
            f"found {_describe(value)}. Mend the env or its observation_space."
        )
    if leaf.dtype.kind != "f" and array.dtype != leaf.dtype:
        with np.errstate(invalid="ignore"):
            changed = array.astype(leaf.dtype) != array
        if changed.any():
            raise InvalidResult(
                f"{leaf.name('observation')} holds {array[changed][0]}, which its space's dtype, "
                f"{leaf.dtype}, cannot. Mend the env or its observation_space."
            )
        if array.dtype.kind == "f" and isinstance(value, list | tuple):
            array = np.array(value, leaf.dtype)  # As floats, its large integers were rounded.
    return array.reshape(leaf.shape)


def scalar(what: str, value: Any) -> Any:
    """A flag as one number."""
    if type(value) in _NUMBER_TYPES:
        return value
    array = _numbers(value)
    if array is None or array.size != 1:
        raise InvalidResult(f"{what} must be one number; found {_describe(value)}.")
    return array.item()


def reward_array(value: Any) -> np.ndarray:
    array = _numbers(value)
    if array is None or not array.size:
        raise InvalidResult(
            f"reward must be one number, or an array of them; found {_describe(value)}."
        )
    return array


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(from_tensor(value))
        # Fractions, or an object array of numbers. NumPy would also turn None into NaN.
        if array.dtype == object and all(hasattr(item, "__float__") for item in array.flat):
            array = np.array(array.tolist())
            array = array.astype(float) if array.dtype == object else array
    except (ValueError, TypeError, OverflowError):
        return None
    return array if array.dtype.kind in "biuf" else None


def _describe(value: Any) -> str:
    if value is None:
        return "None"
    if isinstance(value, dict):
        return f"a dict with keys {list(value)}"
    is_typed_array = isinstance(value, np.ndarray) and value.dtype != object
    array = value if is_typed_array else _numbers(value)
    if array is None:
        return f"the {type(value).__name__} {value!r:.80}"
    return f"{array.dtype} of shape {array.shape}"
