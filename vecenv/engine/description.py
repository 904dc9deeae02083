"""The spaces and metadata of a batch of envs, checked against each other."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from vecenv.shm.messages import Report

ObservationMode = str | tuple[Space, Space]


class Description(NamedTuple):
    single_observation_space: Space
    single_action_space: Space
    observation_spaces: list[Space]
    """Each env's own space. Empty unless `observation_mode="different"`."""
    metadata: dict[str, Any]
    render_mode: str | None

    def batched_observation_space(self, mode: ObservationMode, size: int) -> Space:
        if isinstance(mode, tuple):
            return mode[0]
        if mode == "different":
            return batch_differing_spaces(self.observation_spaces)
        return batch_space(self.single_observation_space, size)


def own_mode(metadata: dict[str, Any]) -> AutoresetMode:
    """The autoreset mode of a hosted `VectorEnv`, which resets by itself."""
    return AutoresetMode(metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def check_observation_mode(mode: object) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, Space) for space in mode):
            raise TypeError(
                "As a tuple, observation_mode holds two spaces, (batched, single); found "
                f"{type(mode[0]).__name__} and {type(mode[1]).__name__}."
            )
    elif not isinstance(mode, str) or mode not in ("same", "different"):
        raise ValueError(
            'observation_mode must be "same", "different" or a tuple of the batched and the single '
            f"space; found {mode!r}."
        )


def describe(
    reports: Sequence[Report], mode: ObservationMode, same_actions: bool, offers_mode: bool
) -> Description:
    """Check that the envs' spaces can be batched together, and describe the batch.

    Args:
        reports: Each worker's report, in order.
        mode: The user's `observation_mode`.
        same_actions: Whether the action spaces must have equal bounds too.
        offers_mode: Whether the class has `observation_mode=`, so that an error may advise it.
    """
    spaces = {env: pair for report in reports for env, pair in report.spaces.items()}
    single, action = spaces[0]
    if isinstance(mode, tuple):
        single = mode[1]
    for env, (own, own_action) in spaces.items():
        if mode == "same" and env and own != single:
            remedy = "They must be equal."
            if offers_mode and _is_alike(own, single):
                remedy = 'Only their bounds differ, so pass observation_mode="different".'
            raise RuntimeError(
                f"The observation space of env {env} is {own}, and that of env 0 is {single}. "
                + remedy
            )
        if mode != "same" and not _is_alike(own, single):
            raise RuntimeError(
                f"The observation space of env {env}, {own}, must have the shape and dtype of "
                f"{single}."
            )
        if env and own_action != action and (same_actions or not _is_alike(own_action, action)):
            raise RuntimeError(
                f"The action space of env {env} is {own_action}, and that of env 0 is {action}. "
                f"They must be {'equal' if same_actions else 'of one shape and dtype'}."
            )
    each = [own for own, _ in spaces.values()] if mode == "different" else []
    return Description(single, action, each, reports[0].metadata, reports[0].render_mode)


def _is_alike(space: Space, other: Space) -> bool:
    try:
        return space is other or is_space_dtype_shape_equiv(space, other)
    except NotImplementedError:  # A custom space.
        return space == other
