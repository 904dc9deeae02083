"""Gives a rebuilt env all that the user had set, applied or loaded. See `settings.py`."""

import logging

from gymnasium import Env

from vecenv.pickling import Sealed, seal, unseal
from vecenv.slices.settings import COPY, MARK, Settings, is_a_call, shortened
from vecenv.storage import layers
from vecenv.storage.attributes import layers_of, saves_itself
from vecenv.storage.checkpoint import Chunks, Load, Record
from vecenv.storage.origin import Origin
from vecenv.storage.reading import Reader

logger = logging.getLogger("vecenv")

_CHEAP_BYTES = 1_000_000  # An env with less data than this is copied whenever the parent offers.
_LEAST_CALL_BYTES = 10_000  # What a small call counts as, so that 100 calls equal a cheap copy.


def fold(
    env: int, instance: Env, origin: Origin, settings: Settings, may_drop_calls: bool
) -> tuple[Settings, Sealed] | None:
    """Shorter settings, and the `Load` of a copy that makes up for them. None keeps the calls.

    A copy that is large, or may lack something, is made only when the calls weigh as much.
    """
    stack, chunks = layers_of(instance), Chunks()
    copy_bytes = max(_CHEAP_BYTES, origin.data_bytes())
    is_due = _weight_of_calls(settings) >= copy_bytes
    may_be_whole = may_drop_calls and not any(saves_itself(type(each)) for each in stack)
    if not (is_due or (may_be_whole and copy_bytes == _CHEAP_BYTES)):
        return None
    copied, obstacle = layers.save_what_can_be(stack, origin, chunks)
    if obstacle and not is_due:
        return None
    load = Load({env: Record([], copied, b"", False, obstacle)}, chunks, {})
    return shortened(settings, may_be_whole and not obstacle) | {COPY: MARK}, seal(load)


def _weight_of_calls(settings: Settings) -> int:
    """Roughly the bytes of the calls that have names of their own."""
    calls = (call for name, call in settings.items() if is_a_call(name))
    return sum(max(len(call), _LEAST_CALL_BYTES) for call in calls)


def catch_up(
    env: int,
    instance: Env,
    origin: Origin,
    settings: Settings,
    copies: dict[int, Sealed],
    with_variables: bool,
) -> None:
    """Repeat an env's settings on its new instance, and load its copy at the place of the mark.

    `with_variables` also loads the variables of modules and classes, which envs that are already
    running in this process would share.
    """
    was_reset = False
    for name, call in settings.items():
        if name == COPY and env in copies:
            _load(env, instance, origin, unseal(copies[env]), with_variables)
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


def _load(env: int, instance: Env, origin: Origin, load: Load, with_variables: bool) -> None:
    record, reader = load.records[env], Reader(load.chunks)
    stack = layers_of(instance)[record.added_layers :]
    layers.prepare(stack, origin, record.copied, reader, with_variables)()
    if record.problem:
        _warn(env, f"a part of what was loaded or applied, since {record.problem}")


def _warn(env: int, what: str) -> None:
    logger.warning("The rebuilt env %d may lack %s.", env, what)
