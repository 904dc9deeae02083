"""Finds signs that an env keeps state in its process, where the other envs would meet it.

A false alarm costs only speed. A sign is worded to follow "an env", as in "changes os.environ".
"""

import collections
import contextlib
import ctypes
import inspect
import itertools
import os
import random
import signal
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vecenv.introspection import package_of
from vecenv.isolation.env_code import EnvCode, Named, nested_envs
from vecenv.isolation.fork_shared import is_shared_by_forks
from vecenv.isolation.interception import intercepted, is_importing
from vecenv.isolation.randomness import global_generator_of
from vecenv.isolation.user_code import ATOMS, CONTAINERS, is_users, walk
from vecenv.system import opengl

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_TELLING_WORDS = {
    "current_process": "asks which process it is in",
    "GLContext": "makes an OpenGL context of its own",
}
_CALLBACKS = ("control", "passive", "sensor", "contactfilter", "act_dyn", "act_gain", "act_bias")
_LONGEST_CHECKED_ARRAY = 1 << 20
_LONGEST_CHECKED_LIST = 2000


class Watch:
    """Watches a process for signs. Make it before the first env is built, and `add` each env."""

    def __init__(self) -> None:
        self._held = contextlib.ExitStack()
        self._kinds: dict[tuple[type, ...], EnvCode] = {}
        self._factories: set[object] = set()
        self._fingerprints: dict[int, tuple[Named, EnvCode, int]] = {}
        self._variables: dict[tuple[int, str], tuple[Callable[[], object], object]] = {}
        self._settings = _settings_of_the_process()
        self._asked_for_the_pid: set[str] = set()
        self._variable: str | None = None
        self._draws_safely = False

    def intercept_calls(self) -> None:
        """Notice `os.getpid()` and changes to `os.environ`, until `stop_intercepting`."""
        getpid, putenv, unsetenv = os.getpid, os.putenv, os.unsetenv

        def noting_the_caller() -> int:
            if not is_importing():
                self._asked_for_the_pid.add(sys._getframe(1).f_globals.get("__name__", ""))
            return getpid()

        def noting_the_variable(change: Callable[..., None]) -> Callable[..., None]:
            def changing(name: Any, *value: Any) -> None:
                new = os.fsdecode(*value) if value else None
                if os.environ.get(os.fsdecode(name)) != new and not is_importing():
                    self._variable = os.fsdecode(name)
                change(name, *value)

            return changing

        replacements: dict[str, Callable] = {
            "getpid": noting_the_caller,
            "putenv": noting_the_variable(putenv),
            "unsetenv": noting_the_variable(unsetenv),
        }
        self._held.enter_context(intercepted(os, replacements))

    def stop_intercepting(self) -> None:
        self._held.close()

    def add(self, factory: Callable, env: object) -> EnvCode | None:
        """Read the code of an env that was just built. Returns None if that code is not new."""
        layers = nested_envs(env)
        kind = tuple(map(type, layers))
        function = getattr(factory, "func", factory)
        maker = kind, getattr(function, "__code__", type(function))
        if maker in self._factories:
            return None
        self._factories.add(maker)
        packages = {package_of(base.__module__) for cls in kind for base in cls.__mro__}
        env_code = self._kinds.setdefault(kind, EnvCode(packages - sys.stdlib_module_names))
        env_code.add([factory], layers)
        for named in (*env_code.shared.values(), *env_code.defaults):
            if id(named.value) not in self._fingerprints:
                self._fingerprints[id(named.value)] = (
                    named,
                    env_code,
                    _fingerprint(named.value, env_code),
                )
        for name, read in env_code.variables.items():
            self._variables.setdefault((id(env_code), name), (read, read()))
        # Gymnasium's viewer, once vecenv has patched it, and dm_control's make their own context
        # current for each frame.
        drawers = ("mujoco_renderer", "physics", "_physics")
        self._draws_safely |= any(_has(layer, name) for layer in layers for name in drawers)
        return env_code

    def find_sign(self) -> str | None:
        """The first sign in the envs' code or in what they have done so far, if there is one."""
        return next(self._signs(), None)

    def find_changed_value(self) -> str | None:
        """`find_sign`, but only for changes to the shared values, which is cheaper."""
        return next(self._changed_values(), None)

    def _changed_values(self) -> Iterator[str]:
        for named, env_code, before in self._fingerprints.values():
            if _fingerprint(named.value, env_code) != before:
                yield f"changes {named.name}, which the envs of a process share"
        for (_, name), (read, first) in self._variables.items():
            if (now := read()) is not first and not (type(now) in ATOMS and now == first):
                yield f"changes {name}, which the envs of a process share"

    def _signs(self) -> Iterator[str]:
        if self._variable is not None:
            yield f"changes os.environ[{self._variable!r}]"
        for env_code in self._kinds.values():
            if any(is_users(module, env_code.packages) for module in self._asked_for_the_pid):
                yield "asks for the pid"
            yield from _signs_in_code(env_code)
        yield from self._changed_values()
        for name, now in _settings_of_the_process().items():
            is_safe = name == "the current OpenGL context" and self._draws_safely
            if now != self._settings[name] and not is_safe:
                yield f"changes {name}"


def _has(layer: object, name: str) -> bool:
    return inspect.getattr_static(layer, name, None) is not None


def _signs_in_code(env_code: EnvCode) -> Iterator[str]:
    for name, value in env_code.changed():
        if not is_shared_by_forks(value) and value is not os.environ:
            yield f"changes {name}, which the envs of a process share"
    for name, value in env_code.shared.values():
        if issubclass(type(value), CONTAINERS) and not len(value):
            yield f"uses {name}, an empty container that the envs of a process share"
        if any(map(_is_changed_by_use, walk(value, env_code.packages))):
            yield f"uses {name}, whose state the envs of a process share"
    yield from (sign for word, sign in _TELLING_WORDS.items() if word in env_code.words)


def _is_changed_by_use(value: object) -> bool:
    """Whether this is a random generator, an iterator or a C library."""
    kind = type(value)
    if kind in ATOMS or global_generator_of(value) or issubclass(kind, random.SystemRandom):
        return False
    is_torchs = (kind.__module__, kind.__name__) == ("torch._C", "Generator")
    is_iterator = hasattr(kind, "__next__") and not is_shared_by_forks(value)
    return is_torchs or is_iterator or issubclass(kind, (*_GENERATORS, ctypes.CDLL))


def _fingerprint(value: object, env_code: EnvCode) -> int:
    """A number that changes when a value does. A cache's order is ignored, as reads change it."""
    total = 0
    for part in walk(value, env_code.packages):
        kind = type(part)
        if kind is np.ndarray and not (part.dtype.hasobject or is_shared_by_forks(part)):
            total += zlib.crc32(part.flat[: _LONGEST_CHECKED_ARRAY // part.itemsize].tobytes())
        elif kind in (list, collections.deque):
            total += hash(tuple(map(_atom, itertools.islice(part, _LONGEST_CHECKED_LIST))))
        else:
            total += hash((kind, _atom(part)))
    return total


def _atom(value: object) -> object:
    return value if type(value) in ATOMS else None


def _settings_of_the_process() -> dict[str, object]:
    mujoco, display = sys.modules.get("mujoco"), sys.modules.get("pygame.display")
    getters = (getattr(mujoco, f"get_mjcb_{name}", None) for name in _CALLBACKS)
    return {
        "the working folder": os.stat(".").st_ino,
        "the handler of SIGALRM": hasattr(signal, "SIGALRM") and signal.getsignal(signal.SIGALRM),
        "MuJoCo's callbacks": [callback for get in getters if get and (callback := get())],
        "pygame's display": display and display.get_surface(),
        "the current OpenGL context": opengl.current_contexts(),
    }
