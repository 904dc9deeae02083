"""Turns the factories into what workers build their envs from, and chooses how workers start."""

import contextlib
import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import gymnasium

from vecenv.engine.options import Options
from vecenv.mirror.source import Mirror
from vecenv.mirror.store import Store, freeze
from vecenv.shm.messages import Recipe
from vecenv.workers import registry


class Package(NamedTuple):
    """Whoever starts the workers calls `answer` while waiting for them, and in the end `close`."""

    recipe: Recipe
    method: str
    answer: Callable[[], bool] = lambda: False
    close: Callable[[], None] = lambda: None
    descriptors: Sequence[int] = ()
    """For each worker to inherit."""
    paths_on_disk: Sequence[str] = ()


class _Unpicklable(Exception):
    pass


def pack(env_fns: Sequence[Callable], options: Options) -> Package:
    """The method is fork if that was asked for, or if a factory cannot be pickled.

    "forkserver" starts fresh interpreters too. The server is the caller's, so it may have run the
    script, and a signal to the whole job would end it.
    """
    forked = Package(Recipe({}, {}), "fork")
    if options.context == "fork" and options.record_dir is None:
        return forked
    with contextlib.ExitStack() as held:
        mirror = held.enter_context(contextlib.closing(Mirror()))
        try:
            recipe = _recipe(env_fns, mirror)
        except _Unpicklable as problem:
            _allow_a_fork(problem, options)
            return forked
        mirror.finish()
        if options.context == "fork":  # The workers ask nothing, so a recording needs it all now.
            mirror.answer_in_advance(_entry_points())
        return Package(
            recipe._replace(store=mirror.store.address),
            "fork" if options.context == "fork" else "spawn",
            mirror.answer,
            held.pop_all().close,
            mirror.packer.sharing.descriptors,
            mirror.store.paths_on_disk,
        )


def pack_for_nodes(env_fns: Sequence[Callable]) -> Recipe:
    """A recipe that holds its whole store."""
    with contextlib.closing(Mirror(remote=True)) as mirror:
        try:
            recipe = _recipe(env_fns, mirror)
        except _Unpicklable as problem:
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
    return Package(recipe, "spawn", close=store.close, paths_on_disk=store.paths_on_disk)


def _recipe(env_fns: Sequence[Callable], mirror: Mirror) -> Recipe:
    pickled: dict[int, bytes] = {}
    for env, env_fn in enumerate(env_fns):
        try:
            if id(env_fn) not in pickled:
                pickled[id(env_fn)] = mirror.packer.factory(env_fn)
        except Exception as error:
            raise _Unpicklable(f"The factory of env {env} cannot be pickled ({error})") from error
    factories = {env: pickled[id(env_fn)] for env, env_fn in enumerate(env_fns)}
    return Recipe(factories, registry.snapshot(mirror.packer.value))


def _allow_a_fork(problem: _Unpicklable, options: Options) -> None:
    if options.record_dir is not None:
        raise ValueError(f"{problem}, and record_dir= has to store it.") from problem.__cause__
    can_fork = "fork" in multiprocessing.get_all_start_methods()
    remedy = "Create that object inside the factory"
    if can_fork:
        remedy += ', or pass context="fork"'
    if options.context or not can_fork:
        raise ValueError(f"{problem}. {remedy}.") from problem.__cause__
    warnings.warn(
        f"{problem}, so the workers are forked and inherit this process's CUDA, OpenGL and thread "
        f"state. {remedy}.",
        stacklevel=3,
    )


def _entry_points() -> list[str]:
    """The names in the script that registrations give as strings."""
    specs = gymnasium.registry.values()
    points = (str(each) for spec in specs for each in (spec.entry_point, spec.vector_entry_point))
    return [point.removeprefix("__main__:") for point in points if point.startswith("__main__:")]
