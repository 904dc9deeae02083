"""Turns the factories into what fresh workers and replays build their envs from."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import gymnasium

from vecenv.mirror.source import Mirror
from vecenv.mirror.store import Store, freeze
from vecenv.shm.messages import Recipe
from vecenv.workers import registry


class Package(NamedTuple):
    """Whoever starts the workers calls `close` in the end."""

    recipe: Recipe
    descriptors: Sequence[int] = ()
    """For each fresh worker to inherit."""
    paths_on_disk: Sequence[str] = ()
    close: Callable[[], None] = lambda: None


class Unpicklable(Exception):
    pass


def pack(env_fns: Sequence[Callable], *, fresh: bool, recorded: bool) -> Package:
    with contextlib.ExitStack() as held:
        mirror = held.enter_context(contextlib.closing(Mirror()))
        recipe = _recipe(env_fns, mirror)
        mirror.answer_in_advance(_entry_points())
        mirror.finish()
        return Package(
            recipe._replace(store=mirror.store.address._replace(questions=None)),
            mirror.packer.sharing.descriptors,
            mirror.store.paths_on_disk,
            held.pop_all().close,
        )


def pack_for_nodes(env_fns: Sequence[Callable]) -> Recipe:
    """A recipe that holds its whole store."""
    with contextlib.closing(Mirror(remote=True)) as mirror:
        try:
            recipe = _recipe(env_fns, mirror)
        except Unpicklable as problem:
            raise ValueError(
                f"{problem}, so it cannot reach its node. Create that object inside the factory."
            ) from problem.__cause__
        mirror.answer_in_advance(_entry_points())
        mirror.finish()
        return recipe._replace(store=freeze(mirror.store.address))


def unpack_on_a_node(recipe: Recipe) -> Package:
    assert isinstance(recipe.store, bytes)
    store = Store(recipe.store)
    recipe = recipe._replace(store=store.address)
    return Package(recipe, close=store.close, paths_on_disk=store.paths_on_disk)


def _recipe(env_fns: Sequence[Callable], mirror: Mirror) -> Recipe:
    pickled: dict[int, bytes] = {}
    for env, env_fn in enumerate(env_fns):
        try:
            if id(env_fn) not in pickled:
                pickled[id(env_fn)] = mirror.packer.factory(env_fn)
        except Exception as error:
            raise Unpicklable(f"The factory of env {env} cannot be pickled ({error})") from error
    factories = {env: pickled[id(env_fn)] for env, env_fn in enumerate(env_fns)}
    return Recipe(factories, registry.snapshot(mirror.packer.value))


def _entry_points() -> list[str]:
    """The names in the script that registrations give as strings."""
    specs = gymnasium.registry.values()
    points = (str(each) for spec in specs for each in (spec.entry_point, spec.vector_entry_point))
    return [point.removeprefix("__main__:") for point in points if point.startswith("__main__:")]
