"""Keeps alive the former names of functions and classes, which stored pickles may hold."""

from __future__ import annotations

import pkgutil
import sys
import types
from typing import Any

_CALLS = "vecenv.workers.calls"
_MOVED = {
    "vecenv.front": {"_call": f"{_CALLS}:call_or_read", "_set_attr": f"{_CALLS}:set_attr"},
    "vecenv._sb3_calls": {
        name: f"{_CALLS}:{name}" for name in ("get_attr", "has_attr", "call_method", "is_wrapped")
    },
    "vecenv.workers.kinds": {"SliceFactory": f"{__name__}:_SliceFactory"},
}


def install() -> None:
    """Make the old names importable. A custom unpickler would miss the pickles within pickles."""
    for old, names in _MOVED.items():
        module = sys.modules[old] = types.ModuleType(old)
        vars(module).update({name: pkgutil.resolve_name(new) for name, new in names.items()})


class _SliceFactory:
    """A factory together with a way of stepping it, of which a replay needs only the first."""

    factory: Any

    def __call__(self) -> object:
        return self.factory()
