"""Settings that are for the slice, and not for the env.

They travel as `set_attr` does, under names that no attribute has, so that a rebuilt env and a
checkpoint get them too.
"""

from typing import Any

from vecenv.pickling import Sealed, unseal

AUTORESET_OPTIONS = "(autoreset options)"
EARLIER_RESTARTS = "(restarts before the checkpoint)"


def note(env: Any, value: Sealed) -> None:
    """The call that carries such a setting. It leaves the env alone."""


def noted(settings: dict[str, Sealed], name: str) -> Any:
    """A new copy of a setting's value, or None."""
    if name not in settings:
        return None
    _, (value,) = unseal(settings[name])
    return unseal(value)
