"""The checkpoint as a user holds it. docs/formats.md gives the format."""

import functools
import hashlib
import pickle
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from vecenv.errors import VecEnvError

FORMAT = "vecenv checkpoint"
VERSION = 1
_CHUNK_BYTES = 1 << 16
_decompress = functools.lru_cache(32)(zlib.decompress)  # The next env needs mostly the same chunks.

Chunks = dict[bytes, bytes]
"""Compressed pieces of large buffers, by digest. What envs have in common is so held once."""


class Pickled(NamedTuple):
    data: bytes
    buffers: list[list[bytes]]
    """For each large buffer, the digests of its chunks."""


class Record(NamedTuple):
    """One env's part of a checkpoint."""

    identity: list[str]
    copied: Pickled
    """The layers that can be copied."""
    standing: bytes
    """What its slice knows of it: its episode, seeds, settings, global generators and log."""
    replayed: bool
    """Whether some layer needs the log to be played again."""
    problem: str | None
    """Why its episode is lost, and the remedy."""


class Result(NamedTuple):
    """One that a pool has yet to deliver. The observation is the env's latest."""

    reward: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    final: tuple[Any, dict[str, Any]] | None


class Load(NamedTuple):
    """What a worker is sent for each env."""

    record: Record
    chunks: Chunks
    result: Result | None


class Loaded(NamedTuple):
    """What it answers: all that a restart needs, and why the episode is lost, if it is."""

    seed: int | None
    settings: dict[str, Any]
    problem: str | None


def pack(content: dict[str, Any]) -> dict[str, Any]:
    data = pickle.dumps(content, 5)
    digest = hashlib.sha256(data).hexdigest()
    return {"format": FORMAT, "version": VERSION, "sha256": digest, "data": data}


def unpack(state: Any) -> dict[str, Any]:
    """Check the whole before any of its code runs."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        raise VecEnvError(
            f"This is not a vecenv checkpoint: found {found:.200}. Pass what state_dict() returned."
        )
    if state.get("version") != VERSION:
        raise VecEnvError(
            f"The checkpoint has format version {state.get('version')!r}, and this vecenv reads "
            f"version {VERSION}. Upgrade vecenv."
        )
    data = state.get("data")
    if not isinstance(data, bytes) or hashlib.sha256(data).hexdigest() != state.get("sha256"):
        raise VecEnvError("The checkpoint is damaged: its checksum is wrong. Load an earlier one.")
    return pickle.loads(data)


def split(buffer: memoryview, chunks: Chunks) -> list[bytes]:
    """Add a buffer's pieces to `chunks`, and return their digests."""
    digests = []
    for start in range(0, len(buffer), _CHUNK_BYTES):
        piece = buffer[start : start + _CHUNK_BYTES]
        digests.append(digest := hashlib.sha1(piece, usedforsecurity=False).digest())
        if digest not in chunks:
            chunks[digest] = zlib.compress(piece, 1)
    return digests


def join(digests: list[bytes], chunks: Chunks) -> bytearray:
    return bytearray().join(_decompress(chunks[digest]) for digest in digests)
