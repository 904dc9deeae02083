"""What the batched forms of all envs have in common."""

from collections.abc import Iterable
from typing import Any

from numpy import int64, ndarray

from vecenv.slices.batched.batch import Batch, stacked
from vecenv.slices.batched.layer import Layer, Objects, Unbatchable
from vecenv.slices.batched.watch import Snapshot, Watch


class Core(Layer):
    """The innermost layer, which steps the envs themselves. A subclass adds `together`."""

    kind = ""
    """What `stats()` calls the path."""

    def __init__(self, objects: Objects, inner: None, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        if any(env.render_mode == "human" for env in objects.values()):
            raise Unbatchable(f'{type(self.first).__name__} has render_mode="human"')
        self.require_alike()
        snapshot.add(lambda env, watch: tuple(map(id, self.held(objects[env], watch))))
        self.stepped = 0
        """Counts the envs that were stepped together."""

    def held(self, instance: Any, watch: Watch) -> tuple:
        """The parts of an env that the batched form keeps hold of."""
        return ()

    def ready(self, instance: Any) -> bool:
        """False while an env needs the plain path, as it does until its first reset."""
        return True

    def all_ready(self, instances: Iterable[Any]) -> bool:
        return all(map(self.ready, instances))

    def step(self, batch: Batch) -> None:
        actions, ids = stacked(batch.actions), batch.ids
        if actions is None and {*map(type, batch.actions)} <= {int, int64}:
            actions = self.from_integers(batch.actions)
        if (
            actions is not None
            and ids
            and (not self.watcher.always or self.all_ready(map(self.objects.__getitem__, ids)))
            and self.together(batch, actions)
        ):
            self.stepped += len(ids)
        else:
            self.step_each(batch)

    def settle(self) -> None:
        """Do what the steps have left out because nothing could see it."""

    def review(self) -> None:
        """After a call into the envs, read again whatever the snapshot does not cover."""

    def from_integers(self, actions: list[int]) -> ndarray | None:
        """The actions as an array, if the env treats Python's integers as it does NumPy's."""
        return None

    def together(self, batch: Batch, actions: ndarray) -> bool:
        """Step the envs. Returns False, with nothing changed, if their own code must do it."""
        raise NotImplementedError
