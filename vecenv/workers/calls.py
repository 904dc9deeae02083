"""What the fronts have a worker run on an env.

These stand apart so that a worker imports no front, and so neither SB3 nor torch. Recordings hold
their names: see `vecenv.storage.moved` before renaming one.
"""

import functools
from collections.abc import Callable
from typing import Any

from gymnasium import Env, Wrapper


def call_or_read(env: Env, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    attribute = env.get_wrapper_attr(name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def set_attr(env: Env, name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)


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


def apply_beneath(function: Callable, joint: Any, *args: Any) -> Any:
    """For the PettingZoo env inside a `JointEnv`."""
    return function(joint.env, *args)


def kind_of(function: Callable, arguments: tuple) -> str | None:
    """A name that is the same for calls that do alike, or None for one that only reads."""
    if function in (get_attr, has_attr, is_wrapped):
        return None
    if function in (call_or_read, call_method):
        return None if arguments[0] == "render" else f"{arguments[0]}()"
    while isinstance(function, functools.partial):
        function = function.args[0] if function.func is apply_beneath else function.func
    code = getattr(function, "__code__", None)
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"apply({name}, line {code.co_firstlineno})" if code else f"apply({name})"
