"""Gives a rebuilt env all that the user had set, applied or loaded."""

import logging
from typing import Any

from vecenv.pickling import Sealed, unseal
from vecenv.slices.settings import COPY, Settings, is_a_call
from vecenv.storage import layers
from vecenv.storage.attributes import layers_of
from vecenv.storage.checkpoint import Load
from vecenv.storage.origin import Origin
from vecenv.storage.reading import Reader

logger = logging.getLogger("vecenv")


def catch_up(
    env: int,
    instance: Any,
    origin: Origin,
    settings: Settings,
    copies: dict[int, Sealed],
    is_alone: bool,
) -> None:
    """`is_alone` says that no other env uses the modules of this process."""
    was_reset = False
    for name, call in settings.items():
        if name == COPY and env in copies:
            _load(env, instance, origin, unseal(copies[env]), is_alone)
            continue
        function, arguments = unseal(call)
        while True:
            try:
                function(instance, *arguments)
            except Exception as error:
                if not is_a_call(name):
                    raise
                if not was_reset:  # The call may need an episode, as it had the first time.
                    was_reset = True
                    instance.reset(seed=0)
                    continue
                _warn(env, f"what {name.partition('#')[0]} did, which now raised {error!r}")
            break


def _load(env: int, instance: Any, origin: Origin, load: Load, is_alone: bool) -> None:
    record = load.records[env]
    layers.prepare(layers_of(instance), origin, record.copied, Reader(load.chunks), is_alone)()
    if record.problem:
        _warn(env, f"a part of what was loaded or applied, since {record.problem}")


def _warn(env: int, what: str) -> None:
    logger.warning("The rebuilt env %d may lack %s.", env, what)
