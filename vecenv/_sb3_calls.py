"""What `vecenv.sb3` runs in workers. It stands apart so that they import neither SB3 nor torch."""

from __future__ import annotations

from typing import Any

from gymnasium import Env, Wrapper


def get_attr(env: Env, name: str) -> Any:
    return env.get_wrapper_attr(name)


def has_attr(env: Env, name: str) -> bool:
    try:
        env.get_wrapper_attr(name)
    except AttributeError:
        return False
    return True


def call_method(env: Env, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def class_name(cls: type) -> tuple[str, str]:
    # Not the qualified name, which a class loses when cloudpickle sends it by value.
    return cls.__module__, cls.__name__


def is_wrapped(env: Env, name: tuple[str, str]) -> bool:
    """By name, because unpickling the usual class, `Monitor`, would import SB3 and torch."""
    while isinstance(env, Wrapper):
        if name in map(class_name, type(env).__mro__):
            return True
        env = env.env
    return False
