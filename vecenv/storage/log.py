"""The log of one env's current episode, from which recordings and checkpoints are made.

It is a mapped file, which outlives a segfault without a system call per step. Its entries are those
of a recording.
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
from vecenv.system.files import map_file, reserve

# A log starts with a buffer of its latest entries. Older ones are spilled after it.
_BUFFER = 1 << 16
_SIZES = struct.Struct("<QQ")  # The end of the buffered entries, and the bytes spilled.


class Recorder:
    """Stands in for an env's `reset` and `step`, and logs each before it happens.

    If the disk fails it, the log goes on in memory, and the next episode tries the disk again.
    """

    def __init__(
        self,
        env: Any,
        path: str,
        settings: dict[str, Sealed],
        extras: Callable[[], dict[str, Any]],
        complain: Callable[[OSError], None],
    ) -> None:
        """`extras` gives further keys for the entry of each reset."""
        self._env, self._path, self._settings = env, path, settings
        self._extras, self._complain = extras, complain
        self._buffer = memoryview(bytearray(_BUFFER))
        self._on_disk = False
        self._spilled = 0
        self._rewind(self._settings.values())

    def _rewind(self, settings: Iterable[Sealed]) -> None:
        spilled, self._spilled, self._end = self._spilled, 0, _SIZES.size
        self._form: tuple | None = None
        self._older: bytearray | None = bytearray()
        """What was spilled, while the log is in memory. None if some of that is lost."""
        _SIZES.pack_into(self._buffer, 0, self._end, 0)
        for _ in range(2):  # `complain` may have put the folder back.
            try:
                if not self._on_disk:
                    self._create()
                elif spilled:
                    os.truncate(self._path, _BUFFER)
                else:
                    os.stat(self._path)  # The mapping would outlive the file, and tell nobody.
                break
            except OSError as error:
                self._leave_the_disk(error)
        for call in settings:
            self.note_call(call)

    def _create(self) -> None:
        with open(self._path, "wb"):
            reserve(self._path, 0, _BUFFER)
        self._buffer = np.frombuffer(map_file(self._path, _BUFFER), np.uint8).data
        _SIZES.pack_into(self._buffer, 0, self._end, 0)
        self._on_disk = True

    def _leave_the_disk(self, error: OSError) -> None:
        try:
            self._older = bytearray(_read_spilled(self._path, self._spilled))
        except OSError:
            self._older = None
        self._buffer, self._on_disk = memoryview(bytearray(self._buffer)), False
        discard(self._path)  # After a crash, it would pass for the whole episode.
        self._complain(error)

    def reset(self, **arguments: Any) -> Any:
        state = {"python": random.getstate(), "numpy": np.random.get_state(), **self._extras()}
        if arguments.get("seed") is None:
            state.update(random_state(self._env))
        self._rewind(self._settings.values())
        self._append(entry(RESET, dumps({"arguments": arguments, **state})))
        return self._env.reset(**arguments)

    def step(self, action: Any) -> Any:
        self.note_action(action)
        return self._env.step(action)

    def note_action(self, action: Any) -> None:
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
        sealed = seal_or_keep(call.value) if isinstance(call, Kept) else call
        if isinstance(sealed, bytes):  # With no workers, a call need not be picklable.
            self._append(entry(CALL, sealed))

    def entries(self) -> bytes | None:
        """None if the start of the episode was removed from the disk."""
        latest = bytes(self._buffer[_SIZES.size : self._end])
        if self._on_disk:
            try:
                return _read_spilled(self._path, self._spilled) + latest
            except OSError as error:
                self._leave_the_disk(error)
        return None if self._older is None else bytes(self._older) + latest

    def restore(self, entries: bytes) -> None:
        """Make the log what `entries` gave, so that it goes on from there."""
        self._rewind(() if entries else self._settings.values())
        self._append(entries)

    def _append(self, entries: bytes) -> None:
        start = self._end
        end = start + len(entries)
        if end <= _BUFFER:
            self._buffer[start:end] = entries
        else:
            self._spill(bytes(self._buffer[_SIZES.size : start]) + entries)
            end = _SIZES.size
        self._end = end
        _SIZES.pack_into(self._buffer, 0, end, self._spilled)

    def _spill(self, entries: bytes) -> None:
        if self._on_disk:
            try:
                with open(self._path, "r+b") as log:
                    log.seek(_BUFFER + self._spilled)
                    log.write(entries)
                self._spilled += len(entries)
                return
            except OSError as error:
                self._leave_the_disk(error)
        if self._older is not None:
            self._older += entries


def note_actions(recorders: Iterable[Recorder], actions: np.ndarray) -> None:
    """`note_action` for a numeric batch, at a third of the cost."""
    first = actions[0]
    form, size, data = (type(first), first.dtype, first.shape), first.nbytes, actions.tobytes()
    pack_sizes = _SIZES.pack_into
    for row, recorder in enumerate(recorders):
        start = recorder._end
        end = start + ENTRY.size + size
        if end > _BUFFER or recorder._form != form:
            recorder.note_action(actions[row])
            continue
        recorder._buffer[start:end] = recorder._header + data[row * size : (row + 1) * size]
        recorder._end = end
        pack_sizes(recorder._buffer, 0, end, recorder._spilled)


def new_folder(record_dir: str | os.PathLike[str] | None, required: bool) -> str:
    """Where an engine's logs go. A run that is under way can do without."""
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
    return os.path.join(log_dir, str(env))


def discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def left_behind(path: str) -> bytes:
    """The entries of a recorder whose process has died."""
    with open(path, "rb") as log:
        buffer = log.read(_BUFFER).ljust(_SIZES.size, b"\0")
    end, spilled = _SIZES.unpack_from(buffer)
    return _read_spilled(path, spilled) + buffer[_SIZES.size : end]


def _read_spilled(path: str, size: int) -> bytes:
    if not size:
        return b""
    with open(path, "rb") as log:
        log.seek(_BUFFER)
        return log.read(size)
