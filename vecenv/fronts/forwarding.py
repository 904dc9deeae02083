"""Keeps a wrapper that passes unknown names on to its env from hiding its own state."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_ADVICE = {
    "state_dict": "vecenv.state_dict(envs)",
    "load_state_dict": "vecenv.load_state_dict(envs, state), with vecenv.state_dict(envs)",
}


class NotForwarded(Generic[P, R]):
    """A method that no `__getattr__` can reach, such as that of SB3's `VecNormalize`.

    An env has no other way to learn that it is wrapped.
    """

    def __init__(self, method: Callable[Concatenate[Any, P], R]) -> None:
        self._method = method
        functools.update_wrapper(self, method)  # type: ignore[arg-type]

    def __get__(self, instance: object, owner: type) -> Callable[P, R]:
        asker = sys._getframe(1)
        if instance is not None and asker.f_code.co_name in ("__getattr__", "getattr_recursive"):
            name, wrapper = self._method.__name__, type(asker.f_locals.get("self")).__name__
            advice = _ADVICE.get(name, f"envs.unwrapped.{name}(...), if that is what you want")
            raise AttributeError(
                f"{wrapper} has no {name}(), and that of the envs in it would leave {wrapper} "
                f"out. Call {advice}."
            )
        return self._method.__get__(instance, owner)
