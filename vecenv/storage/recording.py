"""Recordings of one env's current episode. docs/failures.md gives the file format.

While an env runs, its episode goes to a log: a mapped file, which outlives a segfault without a
system call per step. When the env fails, the log and the env's recipe become a recording.
"""

import contextlib
import os
import pickle
import random
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from vecenv.errors import VecEnvError
from vecenv.mirror.store import Address, freeze
from vecenv.pickling import Kept, Sealed, dumps, seal_or_keep
from vecenv.shm.messages import Recipe
from vecenv.simulators import SIMULATORS
from vecenv.system.files import map_file, reserve

MAGIC = b"vecenv recording\n"
VERSION = 1
_VERSION = struct.Struct("<I")
_ENTRY = struct.Struct("<cQ")  # Kind and length.
KINDS = SETUP, RESET, CALL, FORM, RAW_ACTION, ACTION = b"S", b"R", b"C", b"F", b"a", b"A"

# A log starts with a buffer of its latest entries. Older ones are spilled after it.
_BUFFER = 1 << 16
_SIZES = struct.Struct("<QQ")  # The end of the buffered entries, and the bytes spilled.


def _entry(kind: bytes, data: bytes) -> bytes:
    return _ENTRY.pack(kind, len(data)) + data


def _log_path(log_dir: str, env: int) -> str:
    return os.path.join(log_dir, str(env))


class Recorder:
    """Stands in for an env's `reset` and `step`, and logs each before it happens."""

    def __init__(
        self,
        env: Any,
        env_id: int,
        log_dir: str,
        settings: dict[str, Sealed],
        extras: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        """`extras` gives further keys for the entry of each reset."""
        self._env, self._settings, self._extras = env, settings, extras
        self._path = _log_path(log_dir, env_id)
        with open(self._path, "wb"):
            reserve(self._path, 0, _BUFFER)
        self._buffer = np.frombuffer(map_file(self._path, _BUFFER), np.uint8).data
        self._spilled = 0
        self._rewind(self._settings.values())

    def _rewind(self, settings: Iterable[Sealed]) -> None:
        spilled, self._spilled, self._end = self._spilled, 0, _SIZES.size
        _SIZES.pack_into(self._buffer, 0, self._end, 0)
        if spilled:
            os.truncate(self._path, _BUFFER)
        self._form: tuple | None = None
        for call in settings:
            self.note_call(call)

    def reset(self, **arguments: Any) -> Any:
        state = {"python": random.getstate(), "numpy": np.random.get_state(), **self._extras()}
        if arguments.get("seed") is None:
            state.update(_random_state(self._env))
        self._rewind(self._settings.values())
        self._append(_entry(RESET, dumps({"arguments": arguments, **state})))
        return self._env.reset(**arguments)

    def step(self, action: Any) -> Any:
        self.note_action(action)
        return self._env.step(action)

    def note_action(self, action: Any) -> None:
        kind = type(action)
        if kind is np.ndarray or isinstance(action, np.number):
            form = (kind, action.dtype, action.shape)
            if form != self._form and action.dtype.kind in "biuf":
                self._form, self._header = form, _ENTRY.pack(RAW_ACTION, action.nbytes)
                described = (action.dtype.str, action.shape, kind is np.ndarray)
                self._append(_entry(FORM, pickle.dumps(described)))
            if form == self._form:
                self._append(self._header + action.tobytes())
                return
        self._append(_entry(ACTION, dumps(action)))

    def note_call(self, call: Sealed) -> None:
        sealed = seal_or_keep(call.value) if isinstance(call, Kept) else call
        if isinstance(sealed, bytes):  # With no workers, a call need not be picklable.
            self._append(_entry(CALL, sealed))

    def entries(self) -> bytes:
        with open(self._path, "rb") as log:
            log.seek(_BUFFER)
            return log.read(self._spilled) + self._buffer[_SIZES.size : self._end]

    def restore(self, entries: bytes) -> None:
        """Make the log what `entries` gave, so that it goes on from there."""
        self._rewind(() if entries else self._settings.values())
        self._append(entries)

    def _append(self, entry: bytes) -> None:
        start = self._end
        end = start + len(entry)
        if end <= _BUFFER:
            self._buffer[start:end] = entry
        else:
            with open(self._path, "r+b") as log:
                log.seek(_BUFFER + self._spilled)
                self._spilled += log.write(bytes(self._buffer[_SIZES.size : start]) + entry)
            end = _SIZES.size
        self._end = end
        _SIZES.pack_into(self._buffer, 0, end, self._spilled)


def note_actions(recorders: Iterable[Recorder], actions: np.ndarray) -> None:
    """`note_action` for a numeric batch, at a third of the cost."""
    first = actions[0]
    form, size, data = (type(first), first.dtype, first.shape), first.nbytes, actions.tobytes()
    pack_sizes = _SIZES.pack_into
    for row, recorder in enumerate(recorders):
        start = recorder._end
        end = start + _ENTRY.size + size
        if end > _BUFFER or recorder._form != form:
            recorder.note_action(actions[row])
            continue
        recorder._buffer[start:end] = recorder._header + data[row * size : (row + 1) * size]
        recorder._end = end
        pack_sizes(recorder._buffer, 0, end, recorder._spilled)


def entries_of(log: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The kind and data of each entry that `Recorder.entries` gave."""
    end = 0
    while end < len(log):
        kind, length = _ENTRY.unpack_from(log, end)
        end += _ENTRY.size + length
        yield kind, log[end - length : end]


def raw_action(form: Any, data: bytes) -> Any:
    dtype, shape, is_array = form
    action = np.frombuffer(data, dtype).reshape(shape).copy()
    return action if is_array else action[()]


def _random_state(env: Any) -> dict[str, Any]:
    env = getattr(env, "unwrapped", env)
    state = {"generator": env.np_random} if hasattr(env, "np_random") else {}
    for simulator in SIMULATORS:
        state.update(simulator.save_state(env))
    return state


def restore_random_state(env: Any, state: dict[str, Any]) -> None:
    """Put back the generators that a reset entry holds."""
    env = getattr(env, "unwrapped", env)
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if "generator" in state:
        # In place, since a wrapper or the env itself may hold the generator under another name.
        ours, saved = env.np_random, state["generator"]
        if type(getattr(ours, "bit_generator", None)) is type(getattr(saved, "bit_generator", 0)):
            ours.bit_generator.state = saved.bit_generator.state
        else:
            env.np_random = saved
    for simulator in SIMULATORS:
        simulator.load_state(env, state)


def discard_log(log_dir: str, env: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(_log_path(log_dir, env))


def save(record_dir: str, log_dir: str, recipe: Recipe, env: int, failure: str) -> str | None:
    """Write the recording of an env that failed, and return its path if there was room for it."""
    setup = {
        "env_id": env,
        "failure": failure,
        "factory": recipe.factories[env],
        "registrations": recipe.registrations,
        "sys_path": [os.path.abspath(folder) for folder in sys.path],
    }
    prefix = f"env{env}-{time.strftime('%Y%m%d-%H%M%S')}-"
    try:
        if isinstance(recipe.store, Address):
            setup["store"] = freeze(recipe.store)
        descriptor, path = tempfile.mkstemp(".vecenv", prefix, record_dir)
        with open(descriptor, "wb") as file:
            file.write(MAGIC + _VERSION.pack(VERSION) + _entry(SETUP, pickle.dumps(setup)))
            # An env that failed in construction has no log.
            with contextlib.suppress(FileNotFoundError), open(_log_path(log_dir, env), "rb") as log:
                buffer = log.read(_BUFFER).ljust(_SIZES.size, b"\0")
                end, left = _SIZES.unpack_from(buffer)
                while left and (chunk := log.read(min(left, _BUFFER))):
                    left -= file.write(chunk)
                file.write(buffer[_SIZES.size : end])
    except OSError as error:
        print(f"vecenv could not save the recording of env {env}: {error}", file=sys.stderr)
        return None
    return path


def read(path: str | os.PathLike[str]) -> Iterator[tuple[bytes, bytes]]:
    """The kind and data of each entry in a recording."""
    with open(path, "rb") as file:
        header = file.read(len(MAGIC) + _VERSION.size)
        if len(header) < len(MAGIC) + _VERSION.size or not header.startswith(MAGIC):
            raise VecEnvError(f"{path} is not a vecenv recording.")
        (version,) = _VERSION.unpack_from(header, len(MAGIC))
        if version != VERSION:
            raise VecEnvError(
                f"{path} has format version {version}, and this vecenv reads version {VERSION}. "
                "Upgrade vecenv."
            )
        size = os.fstat(file.fileno()).st_size
        while head := file.read(_ENTRY.size):
            kind, length = _ENTRY.unpack(head.ljust(_ENTRY.size, b"\xff"))
            if length > size - file.tell():
                raise VecEnvError(f"{path} is cut short or damaged at byte {file.tell()}.")
            yield kind, file.read(length)
