"""Checks of constructor arguments that the envs share."""

from typing import Any

from vecenv.validation import whole_number


def check_positive(**values: Any) -> None:
    """Refuse any of the named values that is not an integer of at least 1."""
    for name, value in values.items():
        whole_number(name, value, 1)


def check_render_mode(render_mode: str | None) -> None:
    if render_mode not in (None, "rgb_array"):
        raise ValueError(f"render_mode must be None or 'rgb_array', not {render_mode!r}.")
