"""Recordings: an env's recipe and its log, saved when it fails. docs/formats.md has the format."""

import contextlib
import hashlib
import os
import pickle
import random
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import Env

from vecenv.errors import VecEnvError
from vecenv.mirror.store import Address, Recipe, for_a_recording
from vecenv.simulators import SIMULATORS

MAGIC = b"vecenv recording\n"
VERSION = 3
_HEADER = struct.Struct(f"<{len(MAGIC)}sI")
ENTRY = struct.Struct("<cQ")  # Kind and length.
_KINDS = SETUP, RESET, CALL, FORM, RAW_ACTION, ACTION = b"S", b"R", b"C", b"F", b"a", b"A"
_DIGEST_BYTES = hashlib.sha256().digest_size
_END_MARK = ENTRY.pack(b"E", _DIGEST_BYTES)


class UnreadableRecording(VecEnvError):
    """A recording is damaged, or cannot be loaded on this machine. The env is not at fault."""


class Event(NamedTuple):
    """A logged reset, step or call. `function(*arguments, **keywords)` repeats it."""

    kind: Literal["reset", "step", "call"]
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def entry(kind: bytes, data: bytes) -> bytes:
    """The bytes of one entry of a log."""
    return ENTRY.pack(kind, len(data)) + data


def entries_of(log: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The kind and data of each entry. Raises `EOFError` if the last is incomplete."""
    end = 0
    while end < len(log):
        kind, length = ENTRY.unpack(log[end : end + ENTRY.size].ljust(ENTRY.size, b"\xff"))
        end += ENTRY.size + length
        if end > len(log):
            raise EOFError
        yield kind, log[end - length : end]


def random_state(env: Env) -> dict[str, Any]:
    """The env's own generators, as a reset entry holds them."""
    env = getattr(env, "unwrapped", env)
    state = {"generator": env.np_random} if hasattr(env, "np_random") else {}
    for simulator in SIMULATORS:
        state.update(simulator.save_state(env))
    return state


def restore_random_state(env: Env, state: dict[str, Any]) -> None:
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


def events(
    log: bytes, env: Env, before_reset: Callable[[Env, dict[str, Any]], None]
) -> Iterator[Event]:
    """The resets, steps and calls in a log, each ready to be run on `env`.

    An entry is unpickled only when its turn comes, since it may need what the env has imported by
    then. `before_reset` is given each reset's entry, to restore the state that the reset began in.
    """
    for kind, data in entries_of(log):
        if kind == FORM:
            dtype, shape, is_array = pickle.loads(data)
        elif kind == RAW_ACTION:
            action = np.frombuffer(data, dtype).reshape(shape).copy()
            yield Event("step", env.step, (action if is_array else action[()],), {})
        elif kind == ACTION:
            yield Event("step", env.step, (pickle.loads(data),), {})
        elif kind == RESET:
            before_reset(env, start := pickle.loads(data))
            yield Event("reset", env.reset, (), {**start["arguments"]})
        elif kind == CALL:
            function, arguments = pickle.loads(data)
            yield Event("call", function, (env, *arguments), {})


def save(record_dir: str, recipe: Recipe, env: int, failure: str, log: bytes) -> str:
    """Write the recording of an env that failed, and return its path. An error leaves no file."""
    assert isinstance(recipe.store, Address)
    recipe = for_a_recording(recipe.store)
    setup = {
        "env_id": env,
        "failure": failure,
        "factory": recipe.factories[env],
        "registrations": recipe.registrations,
        "sys_path": [os.path.abspath(folder) for folder in sys.path],
        "store": recipe.store,
    }
    os.makedirs(record_dir, exist_ok=True)
    prefix = f"env{env}-{time.strftime('%Y%m%d-%H%M%S')}-"
    descriptor, path = tempfile.mkstemp(".vecenv", prefix, record_dir)
    try:
        with open(descriptor, "wb") as file:
            file.write(whole(entry(SETUP, pickle.dumps(setup)) + log))
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise
    return path


def whole(entries: bytes) -> bytes:
    """The bytes of a recording file that has these entries."""
    data = _HEADER.pack(MAGIC, VERSION) + entries + _END_MARK
    return data + hashlib.sha256(data).digest()


def read(path: str | os.PathLike[str]) -> bytes:
    """The entries of a recording. The whole file is checked, and none of its code runs."""
    try:
        with open(path, "rb") as file:
            header = file.read(_HEADER.size)
            data = header + (file.read() if header.startswith(MAGIC) else b"")
    except OSError as error:
        raise UnreadableRecording(str(error)) from None
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise UnreadableRecording(f"{path} is not a vecenv recording, or its start is damaged.")
    if len(header) < _HEADER.size:
        raise UnreadableRecording(f"{path} is not a vecenv recording, or it is cut short.")
    _, version = _HEADER.unpack(header)
    if not 1 <= version <= VERSION:
        raise UnreadableRecording(
            f"{path} has format version {version}, and this vecenv reads up to version {VERSION}. "
            "It is damaged, or you need a newer vecenv."
        )
    if version > 1:
        data, digest = data[:-_DIGEST_BYTES], data[-_DIGEST_BYTES:]
        if not data.endswith(_END_MARK):
            raise UnreadableRecording(f"{path} is cut short or damaged: it has no end mark.")
        if hashlib.sha256(data).digest() != digest:
            raise UnreadableRecording(f"{path} is damaged: its checksum is wrong.")
        data = data.removesuffix(_END_MARK)
    entries = data[_HEADER.size :]
    try:
        kinds = [kind for kind, _ in entries_of(entries)]
    except EOFError:
        kinds = []
    if not kinds:
        raise UnreadableRecording(f"{path} is cut short or damaged: an entry is incomplete.")
    for number, kind in enumerate(kinds, 1):
        if kind not in _KINDS or (kind == SETUP) != (number == 1):
            raise UnreadableRecording(f"{path} is damaged: entry {number} is of kind {kind!r}.")
    return entries
