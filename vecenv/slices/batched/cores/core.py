"""What the batched forms of all envs have in common."""

from collections.abc import Sequence
from typing import Any

from numpy import int64, ndarray

from vecenv.slices.batched.batch import Batch, stacked
from vecenv.slices.batched.layer import Layer, Unbatchable
from vecenv.slices.batched.watch import Watch


class Core(Layer):
    kind = ""
    """What `stats()` calls the path."""

    def __init__(self, objects: dict[int, Any], inner: Any, watched: bool) -> None:
        super().__init__(objects, inner, watched)
        if any(env.render_mode == "human" for env in objects.values()):
            raise Unbatchable(f'{type(self.first).__name__} has render_mode="human"')
        self.require_alike()
        self.watches: dict[int, Watch] = {}
        """The stack fills this, if it has code of the user's."""

    def unchanged(self, ids: Sequence[int]) -> bool:
        """Asked just before the step, since a user's action wrapper has run by then."""
        if not self.watched:
            return True
        return (
            all(map(Watch.intact, map(self.watches.__getitem__, ids)))
            and all(map(self.ready, map(self.objects.__getitem__, ids)))
            and super().unchanged(ids)
        )

    def step(self, batch: Batch) -> None:
        actions = stacked(batch.actions)
        if actions is None and {*map(type, batch.actions)} <= {int, int64}:
            actions = self.from_integers(batch.actions)
        if not (
            actions is not None
            and batch.ids
            and self.unchanged(batch.ids)
            and self.together(batch, actions)
        ):
            self.step_each(batch)

    def from_integers(self, actions: list[int]) -> ndarray | None:
        """For an env that treats Python's integers as it does NumPy's."""
        return None

    def together(self, batch: Batch, actions: ndarray) -> bool:
        """Step the envs, or say with False, and nothing changed, that the real ones must."""
        raise NotImplementedError
