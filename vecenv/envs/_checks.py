"""Checks of constructor arguments that the envs share."""

from vecenv.validation import MOST_IN_A_SIZE, whole_number


def check_positive(**values: object) -> None:
    """Refuse any of the named values that is not an integer of at least 1, or is absurd."""
    for name, value in values.items():
        if name == "max_episode_steps":  # A huge one stands for none.
            whole_number(name, value, 1)
        else:
            whole_number(name, value, 1, MOST_IN_A_SIZE)


def check_render_mode(render_mode: str | None) -> None:
    if render_mode not in (None, "rgb_array"):
        raise ValueError(f"render_mode must be None or 'rgb_array', not {render_mode!r}.")
