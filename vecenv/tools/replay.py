"""Repeats a recorded episode in this process, and says how it went."""

import contextlib
import faulthandler
import pickle
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from vecenv.engine.guardian import guarding
from vecenv.mirror import arrival
from vecenv.storage import moved, recording
from vecenv.storage.recording import UnreadableRecording
from vecenv.workers import registry


def replay(path: str, debug: bool) -> bool:
    """Whether the env got through the recording. A crash ends this process."""
    (_, first), *entries = recording.entries_of(recording.read(path))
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
        return _play(env_id, _Episode(path, factory, entries, debug))


@contextlib.contextmanager
def _loading(path: str) -> Iterator[None]:
    """What goes wrong within this is not the env's doing. Version 1 has no checksum to show so."""
    try:
        yield
    except Exception as error:
        raise UnreadableRecording(
            f"{path} cannot be loaded ({type(error).__name__}: {error}). It is damaged, or needs "
            "the version of Python and the packages that it was made with."
        ) from error


def _play(env_id: int, episode: "_Episode") -> bool:
    if not faulthandler.is_enabled():
        faulthandler.enable(2)
    try:
        episode.play()
    except UnreadableRecording:
        raise
    except Exception:
        traceback.print_exc()
        _say(f"env {env_id} raised in {episode.place}.")
        return False
    finally:
        if episode.env is not None:
            episode.env.close()
    _say(
        f"Replayed {episode.steps} steps, and nothing failed. The cause lay outside the episode: "
        "a signal, a lack of memory, another env in the process, or an earlier episode."
    )
    return True


def _say(line: str) -> None:
    print(line, flush=True)  # A crash would lose what is still buffered.


class _Episode:
    def __init__(
        self, path: str, factory: Any, entries: list[tuple[bytes, bytes]], debug: bool
    ) -> None:
        self.env: Any = None
        self.steps = 0
        self.place = "construction"
        self._path, self._factory, self._entries, self._debug = path, factory, entries, debug
        self._left = len(entries)

    def play(self) -> None:
        """An entry is loaded only when its turn comes: it may need what the env has imported."""
        self.env, form = self._invoke(self._factory), None
        for kind, data in self._entries:
            self._left -= 1
            with _loading(self._path):
                raw = kind == recording.RAW_ACTION
                value = recording.raw_action(form, data) if raw else pickle.loads(data)
                if kind == recording.RESET:
                    recording.restore_random_state(self.env, value)
                    arguments = {**value["arguments"]}
                elif kind == recording.CALL:
                    function, call_arguments = value
            if kind == recording.FORM:
                form = value
            elif kind == recording.RESET:
                self.place = "reset"
                self._invoke(self.env.reset, **arguments)
            elif kind == recording.CALL:
                self._call(function, call_arguments)
            else:
                self.steps += 1
                self.place = f"step {self.steps}"
                self._invoke(self.env.step, value)

    def _call(self, function: Any, arguments: tuple) -> None:
        self.place = f"a call after step {self.steps}"
        try:
            self._invoke(function, self.env, *arguments)
        except Exception as error:  # In the run, too, only that call failed.
            _say(f"Going on after {error!r} in {self.place}.")

    def _invoke(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._left:
            _say(f"Now the last thing recorded: {self.place}.")
            if self._debug:
                import pdb

                pdb.set_trace(header="`step` enters the env.")
        return function(*args, **kwargs)
