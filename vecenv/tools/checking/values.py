"""Inspects what an env returned: fingerprints to compare, and the fit to a space."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from vecenv.shm.spaces import from_tensor

_DEEPEST = 8  # An object of a custom space may refer to itself.


def fingerprints(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, bytes]]:
    """A hash of each part, under a name such as "observation['map']"."""
    value = from_tensor(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield name, _hash(f"{value.dtype}{value.shape}".encode() + value.tobytes())
    elif depth == _DEEPEST:
        yield name, _hash(type(value).__name__.encode())
    elif isinstance(value, np.ndarray):
        yield from fingerprints(name, value.tolist(), depth + 1)
    elif isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from fingerprints(f"{name}[{key!r}]", part, depth + 1)
    elif isinstance(value, set | frozenset):  # Their order differs from process to process.
        yield name, _hash(repr(sorted(map(repr, value))).encode())
    elif repr(value) == object.__repr__(value):  # That shows only an address.
        yield from fingerprints(name, getattr(value, "__dict__", {}), depth + 1)
    else:
        yield name, _hash(repr(value).encode())


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def misfit(name: str, space: Space, value: Any) -> str | None:
    """What keeps the value out of the space, if anything."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Box warns of a list, and then accepts it.
        try:
            if space.contains(value):
                return None
        except (TypeError, ValueError):
            pass
    parts: list[tuple[Any, Space]] = []
    if isinstance(space, spaces.Dict) and isinstance(value, Mapping):
        if set(value) != set(space.spaces):
            return f"{name} has the keys {list(value)}; its space has {list(space.spaces)}"
        parts = list(space.spaces.items())
    elif isinstance(space, spaces.Tuple) and isinstance(value, tuple | list):
        if len(value) != len(space.spaces):
            return f"{name} has {len(value)} parts; its space has {len(space.spaces)}"
        parts = list(enumerate(space.spaces))
    elif isinstance(space, spaces.Box) and isinstance(value, np.ndarray):
        return f"{name} {_box_misfit(space, value)}"
    found = (misfit(f"{name}[{key!r}]", part, value[key]) for key, part in parts)
    return next(filter(None, found), f"{name} is {value!r:.80}, which is not in {space}")


def _box_misfit(space: spaces.Box, value: np.ndarray) -> str:
    if value.shape != space.shape:
        return f"has the shape {value.shape}; its space has {space.shape}"
    if value.dtype.kind in "biuf":
        outside = np.argwhere(~((value >= space.low) & (value <= space.high)))
        if len(outside):
            at = tuple(outside[0].tolist())
            return f"holds {value[at]} at {list(at)}, outside [{space.low[at]}, {space.high[at]}]"
    return f"has the dtype {value.dtype}; its space has {space.dtype}"
