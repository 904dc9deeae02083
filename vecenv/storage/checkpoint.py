"""The checkpoint as a user holds it. docs/formats.md gives the format."""

import functools
import hashlib
import pickle
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from vecenv.errors import VecEnvError

FORMAT = "vecenv checkpoint"
ENV_FORMAT = "vecenv env state"
VERSION = 2
_CHUNK_BYTES = 1 << 16
_decompress = functools.lru_cache(32)(zlib.decompress)  # The next env needs mostly the same chunks.
_MAKERS = {FORMAT: "state_dict()", ENV_FORMAT: "get_state()"}

Chunks = dict[bytes, bytes]
"""Compressed pieces of large buffers, by digest. What envs have in common is so held once."""


class Pickled(NamedTuple):
    """The state of some layers, as `objects.dump` writes it."""

    data: bytes
    """The compressed pickles, without their large buffers."""
    buffers: list[list[bytes]]
    """For each large buffer, the digests of its chunks."""
    read_only: tuple[int, ...] = ()
    """The buffers that any number of envs can be given at once."""
    given: tuple[tuple[int, int], ...] = ()
    """The buffers that the env was built with, each with its index in `Origin.memory`."""
    variables: tuple[str, ...] = ()
    """The paths of the modules' and classes' variables that it holds."""
    drawn_from: tuple[str, ...] = ()
    """The global generators that the env is seen to use."""

    def digests(self) -> list[bytes]:
        return [digest for buffer in self.buffers for digest in buffer]


class Record(NamedTuple):
    """One env's part of a checkpoint."""

    identity: list[str]
    """Each layer's class and plain arguments, which a load compares."""
    copied: Pickled
    """The layers that can be copied."""
    progress: bytes
    """A compressed pickle of the env's episode, seeds, settings, global generators and log."""
    replayed: bool
    """Whether some layer needs the log to be played again."""
    problem: str | None
    """Why the env's episode is lost, and the remedy."""
    added_layers: int = 0
    """How many outer wrappers a later vecenv has put round such an env. A load skips those."""


class Result(NamedTuple):
    """A step's result that a pool has yet to deliver. The observation is the env's latest."""

    reward: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    final: tuple[Any, dict[str, Any]] | None


class Load(NamedTuple):
    """What a worker is sent, once for all its envs."""

    records: dict[int, Record]
    chunks: Chunks
    results: dict[int, Result]
    branching: bool = False
    """Whether the records are one env's state, from `get_state`."""


class Misfit(NamedTuple):
    """Why a record does not fit an env."""

    reason: str
    only_arguments: bool = False
    """Whether the record could be loaded all the same, over the env's constructor arguments."""


class Loaded(NamedTuple):
    """A worker's answer to a load: what a restart needs, and any reason for a lost episode."""

    seed: int | None
    settings: dict[str, Any]
    problem: str | None


def pack(content: dict[str, Any], kind: str = FORMAT) -> dict[str, Any]:
    """A dict of plain values, with the pickled content and its checksum."""
    data = pickle.dumps(content, 5)
    digest = hashlib.sha256(data).hexdigest()
    return {"format": kind, "version": VERSION, "sha256": digest, "data": data}


def unpack(state: object, kind: str = FORMAT) -> dict[str, Any]:
    """The content that `pack` was given, and its version. It is checked before it is unpickled."""
    if not isinstance(state, Mapping) or str(state.get("format")) != kind:
        found = f"the keys {list(state)}" if isinstance(state, Mapping) else type(state).__name__
        if isinstance(state, Mapping) and str(state.get("format")) in _MAKERS:
            found = f"the result of {_MAKERS[state['format']]}"
        raise VecEnvError(
            f"This is not a {kind}: found {found:.200}. Pass what {_MAKERS[kind]} returned."
        )
    if type(version := state.get("version")) is not int or not 1 <= version <= VERSION:
        raise VecEnvError(
            f"This {kind} has format version {version!r:.40}, and this vecenv reads "
            f"versions 1 to {VERSION}. Upgrade vecenv."
        )
    data = state.get("data")
    if not isinstance(data, bytes) or hashlib.sha256(data).hexdigest() != state.get("sha256"):
        raise VecEnvError(f"This {kind} is damaged: its checksum is wrong. Load an earlier one.")
    return {**pickle.loads(data), "version": version}


def split(buffer: memoryview, chunks: Chunks) -> list[bytes]:
    """Add a buffer's pieces to `chunks`, and return their digests."""
    digests = []
    for start in range(0, len(buffer), _CHUNK_BYTES):
        piece = buffer[start : start + _CHUNK_BYTES]
        digests.append(digest := hashlib.sha1(piece, usedforsecurity=False).digest())
        if digest not in chunks:
            chunks[digest] = zlib.compress(piece, 1)
    return digests


def pieces(digests: list[bytes], chunks: Chunks) -> Iterator[bytes]:
    """The pieces of a buffer that `split` took apart."""
    return (_decompress(chunks[digest]) for digest in digests)
