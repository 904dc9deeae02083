"""Importing optional packages."""

from __future__ import annotations

import importlib
from typing import Any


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
