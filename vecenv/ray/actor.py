"""The Ray actor on each node, and the form in which its replies travel."""

from __future__ import annotations

import os
import threading
import traceback
from typing import Any

import ray

from vecenv.pickling import seal, unseal
from vecenv.ray.hosts import Host
from vecenv.ray.messages import Reply, Start
from vecenv.ray.service import Service
from vecenv.ray.shard import Unbuilt
from vecenv.system.cpus import machine_id, read_topology

MAX_CALLS = 4
"""How many messages a node may have unanswered. Each takes a thread there."""

# Ray sends less than this inside the reply, and more through its object store.
_INLINE_BYTES = 100_000


class Node:
    """A message submits work and then waits for results, so that a step costs one round trip.

    The next message must not queue behind that wait: it comes in on another thread and cuts the
    wait short. Ray keeps no order between threads, so messages are numbered and take turns.
    """

    def __init__(self) -> None:
        self._service: Service | None = None
        self._turn = threading.Condition()
        self._next = 0
        self._present: set[int] = set()
        self._closing = False

    def survey(self) -> Host:
        node_id, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return Host(node_id, address, os.getpid(), machine_id(), read_topology())

    def exchange(self, number: int, *commands: bytes) -> Any:
        self._present.add(number)
        self._interrupt()
        with self._turn:
            self._turn.wait_for(lambda: self._next == number or self._closing)
            try:
                return None if self._closing else _packed(self._serve(commands))
            finally:
                self._present.discard(number)
                self._next += 1
                self._turn.notify_all()

    def _interrupted(self) -> bool:
        return self._closing or len(self._present) > 1

    def _interrupt(self) -> None:
        if self._service is not None and self._interrupted():
            self._service.shard.wake()

    def _serve(self, commands: tuple[bytes, ...]) -> Reply:
        reply = Reply()
        try:
            for command in map(unseal, commands):
                if isinstance(command, Start):
                    self._service = Service(command, self._interrupted)
                    reply.reports = self._service.shard.reports
                else:
                    assert self._service is not None
                    self._service.run(command, reply)
            assert self._service is not None
            self._service.fill(reply)
        except Exception as error:
            fatal = error.args[0] if isinstance(error, Unbuilt) else error
            notices = self._service.shard.notices if self._service else []
            return Reply(fatal=fatal, traceback=traceback.format_exc(), notices=notices)
        return reply

    def close(self, timeout: float | None) -> None:
        self._closing = True
        self._interrupt()
        with self._turn:
            self._turn.notify_all()
            if self._service is not None:
                self._service.shard.close(timeout)


def _packed(reply: Reply) -> Any:
    """Bytes skip Ray's own pickler. Large arrays go beside them, and Ray maps those in place."""
    parcel = reply.parcel
    if parcel is None or sum(array.nbytes for array in parcel.arrays.values()) < _INLINE_BYTES:
        return seal(reply)
    reply.parcel = parcel._replace(arrays={})
    return seal(reply), parcel.arrays


def unpacked(packed: Any) -> Reply:
    if isinstance(packed, bytes):
        return unseal(packed)
    reply = unseal(packed[0])
    reply.parcel.arrays.update(packed[1])
    return reply
