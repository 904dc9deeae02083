"""Repeats a recorded episode in this process, and says how it went."""

import contextlib
import faulthandler
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium import Env

from vecenv.engine.guardian import guarding
from vecenv.mirror import arrival
from vecenv.storage import moved, recording
from vecenv.storage.recording import Event, UnreadableRecording
from vecenv.workers import registry

_PLACES = {"reset": "reset", "step": "step {}", "call": "a call after step {}"}


def replay(path: str, debug: bool) -> bool:
    """Repeat a recording, and return whether the env got through it. A crash ends this process.

    With `debug`, pdb stops before the last thing that was recorded.
    """
    log = recording.read(path)
    _, first = next(recording.entries_of(log))
    moved.install()
    with contextlib.ExitStack() as stack:
        with _loading(path):
            setup = pickle.loads(first)
            env_id, failure = setup["env_id"], setup["failure"]
            sys.path.extend(folder for folder in setup["sys_path"] if folder not in sys.path)
            if "store" in setup:
                files = stack.enter_context(arrival.replaying(setup.pop("store")))
                stack.enter_context(guarding(files))
            registry.install(setup["registrations"])
            factory = pickle.loads(setup["factory"])
        _say(f"Recorded: {failure}")
        return _play(path, log, env_id, factory, debug)


@contextlib.contextmanager
def _loading(path: str) -> Iterator[None]:
    """Blame errors on the file and not on the env. Version 1 has no checksum to show damage."""
    try:
        yield
    except Exception as error:
        raise UnreadableRecording(
            f"{path} cannot be loaded ({type(error).__name__}: {error}). It is damaged, or needs "
            "the version of Python and the packages that it was made with."
        ) from error


def _play(path: str, log: bytes, env_id: int, factory: Callable[[], Env], debug: bool) -> bool:
    """Build the env and repeat the log's events. Returns whether nothing raised."""
    if not faulthandler.is_enabled():
        faulthandler.enable(2)
    kinds = (kind for kind, _ in recording.entries_of(log))
    count = sum(kind not in (recording.SETUP, recording.FORM) for kind in kinds)
    env, steps, place = None, 0, "construction"
    try:
        env = _invoke(None, Event("call", factory, (), {}), place, count == 0, debug)
        events = recording.events(log, env, recording.restore_random_state)
        for number in range(1, count + 1):
            with _loading(path):
                event = next(events)
            steps += event.kind == "step"
            place = _PLACES[event.kind].format(steps)
            try:
                _invoke(env, event, place, number == count, debug)
            except Exception as error:
                if event.kind != "call":
                    raise
                _say(f"Going on after {error!r} in {place}.")  # In the run, too, only it failed.
    except UnreadableRecording:
        raise
    except Exception:
        traceback.print_exc()
        _say(f"env {env_id} raised in {place}.")
        return False
    finally:
        if env is not None:
            env.close()
    _say(
        f"Replayed {steps} steps, and nothing failed. The cause lay outside the episode: "
        "a signal, a lack of memory, another env in the process, or an earlier episode."
    )
    return True


def _invoke(env: Env | None, event: Event, place: str, is_last: bool, debug: bool) -> Any:
    """Run an event. `env` is here for the user to inspect in pdb."""
    _, function, args, kwargs = event
    if is_last:
        _say(f"Now the last thing recorded: {place}.")
        if debug:
            import pdb

            pdb.set_trace(header="`step` enters the env, and `p env` shows it.")
    return function(*args, **kwargs)


def _say(line: str) -> None:
    print(line, flush=True)  # A crash would lose what is still buffered.
