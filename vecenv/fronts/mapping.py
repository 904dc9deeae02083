"""`envs.map`: hands items out one at a time, each to the first env of a worker that is free."""

import operator
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from vecenv.engine.core import Engine
from vecenv.engine.ledger import values_of
from vecenv.engine.orders import sealer
from vecenv.errors import WorkerLost
from vecenv.pickling import Sealed
from vecenv.shm.failures import annotate
from vecenv.validation import flag


class _Pickled:
    """Arrives as a function that is pickled only once, which takes longer than many an item."""

    def __init__(self, function: Callable) -> None:
        self._pickled = sealer("The function")(function)

    def __reduce__(self) -> tuple[Callable, tuple[Sealed]]:
        return pickle.loads, (self._pickled,)


def map_items(
    engine: Engine, function: Callable, items: Iterable[Any], progress: bool
) -> list[Any]:
    """See `GymnasiumFront.map`."""
    if not callable(function):
        raise TypeError(f"map() needs a function of an env and an item; found {function!r}.")
    try:
        total, numbered = operator.length_hint(items), enumerate(items)
    except TypeError:
        raise TypeError(f"items must be a list or another iterable; found {items!r}.") from None
    if engine.workers:
        function = cast(Callable, _Pickled(function))
    results: Iterable[tuple[int, Any]] = _as_they_finish(engine, function, numbered)
    if flag("progress", progress):
        from rich.console import Console  # It takes longer to import than all the engine.
        from rich.progress import track

        results = track(results, "Mapping", total or None, console=Console(stderr=True))
    by_index = dict(results)
    return [by_index[index] for index in range(len(by_index))]


def _as_they_finish(
    engine: Engine, function: Callable, numbered: Iterator[tuple[int, Any]]
) -> Iterator[tuple[int, Any]]:
    """Each item's index and result. The first exception ends it, and the rest are abandoned."""
    free = [worker.env_ids.start for worker in reversed(engine.workers)] or [0]
    running: dict[int, tuple[int, int, Any]] = {}
    """The env, the index and the item, by the engine's number for the item."""

    def start(env: int, index: int, item: Any) -> None:
        running[engine.start_item(env, function, item)] = env, index, item

    while True:
        while free and (entry := next(numbered, None)):
            start(free.pop(), *entry)
        if not running:
            return
        for number, returned in engine.take_items().items():
            if number not in running:  # An earlier map has abandoned it.
                continue
            env, index, item = running.pop(number)
            if isinstance(returned, WorkerLost):
                start(env, index, item)
                continue
            try:
                (value,) = values_of({env: returned})
            except Exception as error:
                annotate(error, f"It was running item {index} of map().")
                raise
            free.append(env)
            yield index, value
