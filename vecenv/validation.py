"""Checks that a user's numbers are in range, and that an extra is installed."""

import importlib
import math
import numbers
from typing import Any

from vecenv.system.limits import spare_address_space, spare_memory

# Beyond these, a number is a slip: no machine has the memory, or nobody the time.
MOST_ENVS = 1 << 24
MOST_IN_A_SIZE = 1 << 16
"""The most threads, CPUs, GPUs, nodes, stacked frames, or pixels along a side."""
MOST_REPEATS = 10**9
MOST_SECONDS = 10**9

_BYTES_PER_ENV = 600  # Its places in the rings and in the ledger.


def whole_number(name: str, value: Any, lowest: int, highest: float = math.inf) -> int:
    """The argument `name` as an int. Raises `ValueError` unless it is one, within the bounds."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and lowest <= value <= highest):
        span = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest:,}"
        raise ValueError(f"{name} must be an integer {span}; found {value!r}.")
    return int(value)


def env_count(name: str, value: object, lowest: int = 1) -> int:
    """The argument `name` as a number of envs. Raises `ValueError` if memory cannot hold them."""
    count = whole_number(name, value, lowest, MOST_ENVS)
    if count > MOST_IN_A_SIZE:
        needed, spare = count * _BYTES_PER_ENV, min(spare_memory(), spare_address_space())
        if needed > spare:
            raise ValueError(
                f"{name} is {count:,}. That many envs need at least {needed / 1e9:.1f} GB of "
                f"memory, and {spare / 1e9:.1f} GB can be had."
            )
    return count


def positive_seconds(name: str, value: Any, *, finite: bool = True) -> float:
    """The argument `name` as seconds. Raises `ValueError` unless it is positive.

    More than `MOST_SECONDS` is refused if `finite`, and otherwise counts as infinity.
    """
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and value > 0) or (finite and value > MOST_SECONDS):
        bound = f", up to {MOST_SECONDS:,}" if real and value > 0 else ""
        raise ValueError(f"{name} must be a positive number of seconds{bound}; found {value!r}.")
    return math.inf if value > MOST_SECONDS else float(value)


def wait_seconds(value: Any) -> float:
    """The `timeout` of a wait. A negative one counts as 0."""
    real = isinstance(value, numbers.Real)
    if not (real and value == value):
        raise ValueError(f"timeout must be a number of seconds, or None; found {value!r}.")
    return max(0.0, float(min(value, MOST_SECONDS)))


def flag(name: str, value: object) -> bool:
    """The argument `name` as a bool. Raises `TypeError` for others, such as the string "false"."""
    if value not in (True, False, None):
        raise TypeError(f"{name} must be True or False; found {value!r}.")
    return bool(value)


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
