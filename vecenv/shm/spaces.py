"""A nested space as a flat list of leaves."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

_NUMPY_TYPES = np.ndarray, np.generic
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Leaf(NamedTuple):
    path: tuple[Any, ...]
    space: spaces.Space
    shape: tuple[int, ...]
    dtype: np.dtype | None
    """None for a space without a fixed size (Text, Graph, custom), which takes the side channel."""

    def name(self, root: str) -> str:
        return root + "".join(f"[{key!r}]" for key in self.path)

    def pick(self, value: Any) -> Any:
        for key in self.path:
            value = value[key]
        return value


class SpaceTree:
    """Takes values of a space apart into leaves, and puts them together again."""

    def __init__(self, space: spaces.Space) -> None:
        self.leaves: list[Leaf] = []
        self._skeleton = self._visit(space, ())
        self.is_leaf = self._skeleton is None
        flat = type(self._skeleton) is dict and all(v is None for v in self._skeleton.values())
        self._flat_keys = list(self._skeleton) if flat else None
        self.arrays = [leaf for leaf in self.leaves if leaf.dtype is not None]
        self.opaque = [leaf for leaf in self.leaves if leaf.dtype is None]

    def _visit(self, space: spaces.Space, path: tuple[Any, ...]) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._visit(part, (*path, key)) for key, part in space.spaces.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._visit(part, (*path, i)) for i, part in enumerate(space.spaces))
        if isinstance(space, _ARRAY_SPACES):
            shape = tuple(map(int, space.shape or ()))
            self.leaves.append(Leaf(path, space, shape, np.dtype(np.dtype(space.dtype).str)))
        else:
            self.leaves.append(Leaf(path, space, (), None))
        return None

    def build(self, leaves: Iterable[Any]) -> Any:
        """Nest one value per leaf in dicts and tuples."""
        if self._flat_keys:
            return dict(zip(self._flat_keys, leaves))  # noqa: B905
        return _fill(self._skeleton, iter(leaves))

    def join(self, arrays: list[Any], opaque: Iterable[Any]) -> Any:
        """Nest the values of the array leaves and those of the others."""
        if not self.opaque:
            return arrays[0] if self.is_leaf else self.build(arrays)
        shared, sent = iter(arrays), iter(opaque)
        return self.build([next(sent if leaf.dtype is None else shared) for leaf in self.leaves])

    def is_nested_like(self, value: Any) -> bool:
        """Whether `build` would give back this nesting: the same containers and key order."""
        return _matches(self._skeleton, value)


def _fill(skeleton: Any, leaves: Iterator[Any]) -> Any:
    if skeleton is None:
        return next(leaves)
    if type(skeleton) is dict:
        return {key: _fill(part, leaves) for key, part in skeleton.items()}
    return tuple([_fill(part, leaves) for part in skeleton])


def _matches(skeleton: Any, value: Any) -> bool:
    if skeleton is None:
        return True
    if type(value) is not type(skeleton) or len(value) != len(skeleton):
        return False
    if type(skeleton) is dict:
        return list(value) == list(skeleton) and all(
            map(_matches, skeleton.values(), value.values())
        )
    return all(map(_matches, skeleton, value))


def from_tensor(value: Any) -> Any:
    """Turn a torch, JAX or other tensor into NumPy, and leave anything else as it is."""
    if isinstance(value, _NUMPY_TYPES) or not hasattr(value, "__array__"):
        return value
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        # NumPy has no bfloat16, and float32 holds it exactly.
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if hasattr(value, "detach"):
        return value.detach().cpu().numpy()
    return np.asarray(value) if hasattr(value, "__dlpack__") else value


def same_but_for_unit_axes(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return [n for n in a if n != 1] == [n for n in b if n != 1]
