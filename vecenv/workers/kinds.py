"""Factories that ask for a particular kind of slice."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from typing import Any

PLAIN = "vecenv.slices.plain:EnvSlice"
MUJOCO = "vecenv.slices.batched.slice:MujocoSlice"
HOSTED = "vecenv.slices.hosted:HostedSlice"


@dataclasses.dataclass
class SliceFactory:
    factory: Callable[..., Any]
    kind: str

    def __call__(self, **arguments: Any) -> Any:
        return self.factory(**arguments)


def kind_of(env_fns: Sequence[Callable]) -> str:
    kinds = {env_fn.kind if isinstance(env_fn, SliceFactory) else PLAIN for env_fn in env_fns}
    return kinds.pop() if len(kinds) == 1 else PLAIN


def slice_class(kind: str) -> Any:
    module, name = kind.split(":")
    return getattr(importlib.import_module(module), name)
