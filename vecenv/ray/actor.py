"""The Ray actor on each node, and the form in which its answers travel."""

import copy
import functools
import os
import threading
import traceback
import warnings
from typing import Any

import ray

from vecenv.errors import RemoteTraceback
from vecenv.pickling import seal, unseal
from vecenv.ray.hosts import Host
from vecenv.ray.messages import Answer, AskStats, NodeAttach, Start
from vecenv.ray.service import Service
from vecenv.shm.failures import Location, annotate
from vecenv.system.cpus import machine_id, read_topology

# Ray sends less than this inside the answer, and more through its object store.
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
        self._location: Location | None = None

    def survey(self) -> Host:
        node_id, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return Host(Location(node_id, address), os.getpid(), machine_id(), read_topology())

    def exchange(self, number: int, *orders: bytes) -> Any:
        self._present.add(number)
        self._interrupt()
        with self._turn:
            self._turn.wait_for(lambda: self._next == number or self._closing)
            try:
                return None if self._closing else _packed(self._serve(orders))
            finally:
                self._present.discard(number)
                self._next += 1
                self._turn.notify_all()

    def _interrupted(self) -> bool:
        return self._closing or len(self._present) > 1

    def _interrupt(self) -> None:
        if self._service is not None and self._interrupted():
            self._service.dispatcher.wake()

    def _serve(self, orders: tuple[bytes, ...]) -> Answer:
        answer = Answer()
        try:
            for order in map(unseal, orders):
                if isinstance(order, Start):
                    self._location = order.site.node
                    self._service = Service(order, self._interrupted)
                    answer.reports = self._service.dispatcher.build()
                elif isinstance(order, NodeAttach):
                    self._started().dispatcher.attach(*order)
                elif isinstance(order, AskStats):
                    answer.stats = self._started().dispatcher.stats()
                else:
                    self._started().submit(order)
            self._started().fill(answer)
        except Exception as error:
            failure = functools.partial(_relayed, error, traceback.format_exc(), self._location)
            if self._service is None:
                return Answer(fatal=failure)
            fatal = self._service.ledger.fatal
            return Answer(fatal=fatal or failure, notices=self._service.notices.kept)
        return answer

    def _started(self) -> Service:
        assert self._service is not None
        return self._service

    def close(self, timeout: float | None) -> list[Any]:
        """Returns the warnings, for the caller to give."""
        self._closing = True
        self._interrupt()
        with self._turn, warnings.catch_warnings(record=True) as caught:
            self._turn.notify_all()
            if self._service is not None:
                self._service.close(timeout)
        return [each.message for each in caught]


def _relayed(error: Exception, text: str, location: Location | None) -> Exception:
    """For the caller: an error that the node's ledger does not know of, such as a bad option."""
    error = copy.copy(error)
    annotate(error, f"Raised on {location}.")
    error.__cause__ = RemoteTraceback(text)
    return error


def _packed(answer: Answer) -> Any:
    """Bytes skip Ray's own pickler. Large arrays go beside them, and Ray maps those in place."""
    copied = answer.copied
    if copied is None or sum(array.nbytes for array in copied.arrays) < _INLINE_BYTES:
        return seal(answer)
    answer.copied = copied._replace(arrays=[])
    return seal(answer), copied.arrays


def unpacked(packed: Any) -> Answer:
    if isinstance(packed, bytes):
        return unseal(packed)
    answer = unseal(packed[0])
    answer.copied.arrays.extend(packed[1])
    return answer
