"""The log of one env's current episode, from which recordings and checkpoints are made.

It is a mapped file, which outlives a segfault without a system call per step. The file starts with
the offset at which its entries end, and the entries are those of a recording.
"""

import contextlib
import os
import pickle
import random
import secrets
import struct
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import Env

from vecenv.pickling import Kept, Sealed, dumps, seal_or_keep
from vecenv.storage.recording import (
    ACTION,
    CALL,
    ENTRY,
    FORM,
    RAW_ACTION,
    RESET,
    entry,
    random_state,
)
from vecenv.system.files import map_file

_FIRST_SIZE = 1 << 16
_END = struct.Struct("<Q")


class Recorder:
    """Stands in for an env's `reset` and `step`, and logs each before it happens.

    Args:
        path: The log's file.
        settings: The calls that every episode's log begins with. The caller may change the dict.
        extras: Gives further keys for the entry of each reset.
        complain: Is told when the file is gone or cannot be written, and may restore its folder.
    """

    def __init__(
        self,
        env: Env,
        path: str,
        settings: dict[str, Sealed],
        extras: Callable[[], dict[str, Any]],
        complain: Callable[[OSError], None],
    ) -> None:
        self._env, self._path, self._settings = env, path, settings
        self._extras, self._complain = extras, complain
        self._buffer = memoryview(b"")
        self._start_over(settings.values())

    def _start_over(self, calls: Iterable[Sealed]) -> None:
        """Empty the log, but for these calls."""
        self._end = _END.size
        self._form: tuple[type, np.dtype, tuple[int, ...]] | None = None
        if len(self._buffer) != _FIRST_SIZE or not self._is_on_disk():
            self._resize(_FIRST_SIZE)
        _END.pack_into(self._buffer, 0, self._end)
        for call in calls:
            self.note_call(call)

    def _is_on_disk(self) -> bool:
        try:
            os.stat(self._path)  # A mapping outlives its file, and tells nobody.
        except OSError as error:
            self._complain(error)
            return False
        return True

    def _resize(self, size: int) -> None:
        """Move the log to a new file. If there is no room, it stays in memory meanwhile."""
        self._buffer = memoryview(self._buffer[: self._end].tobytes().ljust(size, b"\0"))
        try:
            with open(self._path, "wb") as file:
                file.write(self._buffer)  # Unlike a hole, written bytes can never cause a SIGBUS.
            self._buffer = memoryview(map_file(self._path, size)).cast("B")
        except OSError as error:
            self._buffer = memoryview(bytearray(self._buffer))
            discard(self._path)  # After a crash, a part would pass for the whole episode.
            self._complain(error)

    def reset(self, **arguments: Any) -> Any:
        state = {"python": random.getstate(), "numpy": np.random.get_state(), **self._extras()}
        if arguments.get("seed") is None:
            state.update(random_state(self._env))
        self._start_over(self._settings.values())
        self._append(entry(RESET, dumps({"arguments": arguments, **state})))
        return self._env.reset(**arguments)

    def step(self, action: object) -> Any:
        self.note_action(action)
        return self._env.step(action)

    def note_action(self, action: Any) -> None:
        """Log an action: as raw bytes if it is numeric, and otherwise as a pickle."""
        kind = type(action)
        if kind is np.ndarray or isinstance(action, np.number):
            form = (kind, action.dtype, action.shape)
            if form != self._form and action.dtype.kind in "biuf":
                self._form, self._header = form, ENTRY.pack(RAW_ACTION, action.nbytes)
                described = (action.dtype.str, action.shape, kind is np.ndarray)
                self._append(entry(FORM, pickle.dumps(described)))
            if form == self._form:
                self._append(self._header + action.tobytes())
                return
        self._append(entry(ACTION, dumps(action)))

    def note_call(self, call: Sealed) -> None:
        """Log a call, given as a pickled `(function, arguments)`."""
        sealed = seal_or_keep(call.value) if isinstance(call, Kept) else call
        if isinstance(sealed, bytes):  # With no workers, a call need not be picklable.
            self._append(entry(CALL, sealed))

    def entries(self) -> bytes:
        """All that has been logged since the episode began."""
        return bytes(self._buffer[_END.size : self._end])

    def restore(self, entries: bytes) -> None:
        """Make the log what `entries` gave, so that it goes on from there."""
        self._start_over(() if entries else self._settings.values())
        self._append(entries)

    def _append(self, entries: bytes) -> None:
        end = self._end + len(entries)
        if end > len(self._buffer):
            self._resize(2 * end)
        self._buffer[self._end : end] = entries
        self._end = end
        _END.pack_into(self._buffer, 0, end)


def note_actions(recorders: Iterable[Recorder], actions: np.ndarray) -> None:
    """`note_action` for a numeric batch, at a third of the cost."""
    first = actions[0]
    form, size, data = (type(first), first.dtype, first.shape), first.nbytes, actions.tobytes()
    write_end = _END.pack_into
    for row, recorder in enumerate(recorders):
        start = recorder._end
        end = start + ENTRY.size + size
        if end > len(recorder._buffer) or recorder._form != form:
            recorder.note_action(actions[row])
            continue
        recorder._buffer[start:end] = recorder._header + data[row * size : (row + 1) * size]
        recorder._end = end
        write_end(recorder._buffer, 0, end)


def new_folder(record_dir: str | os.PathLike[str] | None, required: bool) -> str:
    """Make the folder for an engine's logs. Unless it is `required`, a failure is ignored."""
    if record_dir is None:
        return tempfile.mkdtemp(prefix=".live-")
    folder = os.path.join(record_dir, f".live-{secrets.token_hex(8)}")
    try:
        os.makedirs(folder, 0o700)
    except OSError as error:
        if required:
            problem = f"record_dir cannot be written to ({error.strerror})"
            raise OSError(error.errno, problem, record_dir) from None
    return folder


def path_of(log_dir: str, env: int) -> str:
    """The file of an env's log."""
    return os.path.join(log_dir, str(env))


def discard(path: str) -> None:
    """Remove a log's file, if that can be done."""
    with contextlib.suppress(OSError):
        os.unlink(path)


def left_behind(path: str) -> bytes:
    """The entries of a recorder whose process has died."""
    with open(path, "rb") as log:
        (end,) = _END.unpack(log.read(_END.size).ljust(_END.size, b"\0"))
        return log.read(max(0, end - _END.size))
