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
from collections.abc import Iterator
from typing import Any

import numpy as np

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
    """The fault is the file's, or this machine's, and not the env's."""


def entry(kind: bytes, data: bytes) -> bytes:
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


def raw_action(form: Any, data: bytes) -> Any:
    dtype, shape, is_array = form
    action = np.frombuffer(data, dtype).reshape(shape).copy()
    return action if is_array else action[()]


def random_state(env: Any) -> dict[str, Any]:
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
    """The file that holds these entries."""
    data = _HEADER.pack(MAGIC, VERSION) + entries + _END_MARK
    return data + hashlib.sha256(data).digest()


def read(path: str | os.PathLike[str]) -> bytes:
    """The entries of a recording. All of it is checked, and none of its code runs."""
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
