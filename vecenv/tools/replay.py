"""Repeats a recorded episode in this process, and says how it went."""

import contextlib
import faulthandler
import pickle
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from vecenv.errors import VecEnvError
from vecenv.mirror import arrival
from vecenv.storage import moved, recording
from vecenv.workers import registry


def replay(path: str, count: int, debug: bool) -> bool:
    """Whether the env got through the `count` entries. A crash ends this process."""
    moved.install()
    entries = recording.read(path)
    setup = pickle.loads(next(entries)[1])
    _say(f"Recorded: {setup['failure']}")
    sys.path.extend(folder for folder in setup["sys_path"] if folder not in sys.path)
    with arrival.replaying(setup.pop("store")) if "store" in setup else contextlib.nullcontext():
        return _play(setup, entries, count, debug)


def _play(
    setup: dict[str, Any], entries: Iterator[tuple[bytes, bytes]], count: int, debug: bool
) -> bool:
    registry.install(setup["registrations"])
    if not faulthandler.is_enabled():
        faulthandler.enable(2)
    episode = _Episode(setup["factory"], entries, count - 1, debug)
    try:
        episode.play()
    except Exception:
        traceback.print_exc()
        _say(f"env {setup['env_id']} raised in {episode.place}.")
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


def count_entries(path: str) -> int:
    """Check the whole file before any of its code runs."""
    count = 0
    for count, (kind, _) in enumerate(recording.read(path), 1):
        if kind not in recording.KINDS or (kind == recording.SETUP) != (count == 1):
            raise VecEnvError(f"{path} is damaged: entry {count} is of kind {kind!r}.")
    if not count:
        raise VecEnvError(f"{path} is cut short: it has no entries.")
    return count


class _Episode:
    def __init__(
        self, factory: bytes, entries: Iterator[tuple[bytes, bytes]], count: int, debug: bool
    ) -> None:
        self.env: Any = None
        self.steps = 0
        self.place = "construction"
        self._factory, self._entries, self._left, self._debug = factory, entries, count, debug

    def play(self) -> None:
        self.env = self._invoke(pickle.loads(self._factory))
        for kind, data in self._entries:
            self._left -= 1
            if kind == recording.FORM:
                self._form = pickle.loads(data)
            elif kind == recording.RESET:
                self._reset(pickle.loads(data))
            elif kind == recording.CALL:
                self._call(*pickle.loads(data))
            elif kind == recording.ACTION:
                self._step(pickle.loads(data))
            else:
                self._step(recording.raw_action(self._form, data))

    def _reset(self, entry: dict[str, Any]) -> None:
        self.place = "reset"
        recording.restore_random_state(self.env, entry)
        self._invoke(self.env.reset, **entry["arguments"])

    def _call(self, function: Any, arguments: tuple) -> None:
        self.place = f"a call after step {self.steps}"
        try:
            self._invoke(function, self.env, *arguments)
        except Exception as error:  # In the run, too, only that call failed.
            _say(f"Going on after {error!r} in {self.place}.")

    def _step(self, action: Any) -> None:
        self.steps += 1
        self.place = f"step {self.steps}"
        self._invoke(self.env.step, action)

    def _invoke(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._left:
            _say(f"Now the last thing recorded: {self.place}.")
            if self._debug:
                import pdb

                pdb.set_trace(header="`step` enters the env.")
        return function(*args, **kwargs)
