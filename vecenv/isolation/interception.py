"""Replaces a library's function for a while, under every name by which an env may call it."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Mapping

from vecenv.introspection import namespace
from vecenv.isolation.user_code import user_modules


@contextlib.contextmanager
def intercepted(home: types.ModuleType, replacements: Mapping[str, Callable]) -> Iterator[None]:
    """Replace functions of a module, and the names that `from home import name` has made."""
    swaps = {id(getattr(home, name)): new for name, new in replacements.items()}
    names = [
        (module, name, value)
        for module in (home, *user_modules(inherited=True))
        for name, value in list(namespace(module).items())
        if id(value) in swaps
    ]
    for module, name, original in names:
        setattr(module, name, swaps[id(original)])
    try:
        yield
    finally:
        for module, name, original in names:
            if namespace(module).get(name) is swaps[id(original)]:
                setattr(module, name, original)


def is_importing() -> bool:
    """Whether an import is under way. What one does is not the env's doing: it runs only once.

    The search ends at the worker's own frames. A fork's stack goes on into the script, which may
    have built its envs while it was itself being imported.
    """
    frame: types.FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "vecenv.workers.loop":
        if frame.f_code.co_name == "_call_with_frames_removed":
            return True
        frame = frame.f_back
    return False
