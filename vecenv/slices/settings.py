"""What the user has done to an env, which a rebuilt env and a checkpoint get again.

An env's *settings* are pickled calls by name, in the order they came. A `set_attr` has the
attribute's name, and so replaces the one before it. Any other call gets a name of its own, from
`name_for`. To *fold* the settings is to put a copy of the env in place of those other calls.
"""

import uuid
from typing import Any

from vecenv.pickling import Sealed, seal, unseal

# No attribute has these names. The first two are for the slice, and not for the env.
AUTORESET_OPTIONS = "(autoreset options)"
EARLIER_RESTARTS = "(restarts before the checkpoint)"
COPY = "(copy)"
"""Marks the place among the calls at which the env was loaded or folded."""
COPY_DATA = "(data of the copy)"
"""The `Load` for that place. It is kept apart in a worker, so that no log repeats it."""

Settings = dict[str, Sealed]


def note(env: object, value: Sealed) -> None:
    """The call that carries a setting for the slice. It leaves the env alone."""


def noted(settings: Settings, name: str) -> Any:
    """A new copy of the value of a setting for the slice, or None."""
    if name not in settings:
        return None
    _, (value,) = unseal(settings[name])
    return unseal(value)


MARK = seal((note, (seal(None),)))
"""The value of the setting `COPY`."""


def name_for(kind: str) -> str:
    """A new name for a call. `kind` is an attribute's name, or a function's with parentheses."""
    return f"{kind}#{uuid.uuid4().hex}"


def is_a_call(name: str | None) -> bool:
    """Whether the name is one that `name_for` made."""
    return name is not None and "#" in name


def shortened(settings: Settings, is_copied_whole: bool) -> Settings:
    """The settings to keep beside a new copy of the env.

    The latest value of each attribute stays, for recordings. So does the latest call of each
    function, unless the copy holds all that a call can have done to the env.
    """
    latest = {name.partition("#")[0]: name for name in settings if name != COPY}
    names = {name for name in latest.values() if not (is_copied_whole and ")#" in name)}
    return {name: call for name, call in settings.items() if name in names}
