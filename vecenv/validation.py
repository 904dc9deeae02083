"""Checks that a user's numbers are in range, and that an extra is installed."""

import importlib
import math
import numbers
from typing import Any


def whole_number(name: str, value: Any, lowest: int, highest: float = math.inf) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and lowest <= value <= highest):
        span = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be an integer {span}; found {value!r}.")
    return int(value)


def positive_seconds(name: str, value: Any, *, finite: bool = True) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and value > 0) or (finite and value == math.inf):
        raise ValueError(f"{name} must be a positive number of seconds; found {value!r}.")
    return float(value)


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. Install vecenv's `{extra}` extra: "
            f'run `pip install ".[{extra}]"` in a clone of vecenv.',
            name=error.name,
        ) from error
