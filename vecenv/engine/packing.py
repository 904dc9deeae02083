"""Turns the factories into what fresh workers and replays build their envs from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vecenv.mirror.source import Snapshot
from vecenv.mirror.source import Unpicklable as Unpicklable
from vecenv.mirror.store import Recipe, Store


class Package(NamedTuple):
    """Whoever starts the workers calls `close` in the end."""

    recipe: Recipe
    descriptors: Sequence[int] = ()
    """For each fresh worker to inherit."""
    paths_on_disk: Sequence[str] = ()
    close: Callable[[], None] = lambda: None


def pack(env_fns: Sequence[Callable], *, fresh: bool, recorded: bool) -> Package:
    snapshot = Snapshot(env_fns, fresh=fresh, recorded=recorded)
    return Package(snapshot.recipe, snapshot.descriptors, snapshot.paths_on_disk, snapshot.close)


def pack_for_nodes(env_fns: Sequence[Callable], *, recorded: bool) -> Recipe:
    """A recipe that holds its whole store."""
    try:
        snapshot = Snapshot(env_fns, fresh=True, recorded=recorded, remote=True)
    except Unpicklable as problem:
        raise ValueError(
            f"{problem}, so it cannot reach its node. Create that object inside the factory."
        ) from problem.__cause__
    snapshot.close()
    return snapshot.recipe


def unpack_on_a_node(recipe: Recipe) -> Package:
    assert isinstance(recipe.store, bytes)
    store = Store(recipe.store)
    recipe = recipe._replace(store=store.address)
    return Package(recipe, close=store.close, paths_on_disk=store.paths_on_disk)
