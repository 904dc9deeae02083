"""Values that are nested in dicts, lists and tuples, taken as flat dicts by path."""

from collections.abc import Iterator, Mapping
from typing import Any

Path = tuple[Any, ...]
"""The name of a nest, and then the keys and indices that lead to one of its leaves."""


def leaves(nest: object, path: Path) -> Iterator[tuple[Path, Any]]:
    """Each value in `nest` that is no container, with its path, which begins with `path`."""
    if isinstance(nest, Mapping):
        for key, part in nest.items():
            yield from leaves(part, (*path, key))
    elif isinstance(nest, list | tuple):
        for index, part in enumerate(nest):
            yield from leaves(part, (*path, index))
    else:
        yield path, nest


def filled(nest: object, path: Path, values: Mapping[Path, Any]) -> Any:
    """A nest like `nest`, with the leaves that `values` has for the paths that `leaves` gives."""
    if isinstance(nest, Mapping):
        return {key: filled(part, (*path, key), values) for key, part in nest.items()}
    if isinstance(nest, list | tuple):
        parts = [filled(part, (*path, index), values) for index, part in enumerate(nest)]
        return getattr(type(nest), "_make", type(nest))(parts)
    return values[path]


def name_of(path: Path) -> str:
    """A path as the user would write it, such as `extras['logp']`."""
    return path[0] + "".join(f"[{key!r}]" for key in path[1:])
