"""`num_workers=0`: the same worker loop, run in the caller's process as each command is sent."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any

from vecenv.engine.link import Link
from vecenv.shm import channel as ch
from vecenv.shm.mailbox import LocalMailbox
from vecenv.shm.messages import Recipe
from vecenv.shm.segment import Segment
from vecenv.workers.server import Worker


class _Semaphore:
    """Runs the worker in place of waking it, and never waits."""

    def __init__(self, release: Callable[[], None], ready: Callable[[], bool]) -> None:
        self.release, self._ready = release, ready

    def acquire(self, *_: Any) -> bool:
        return self._ready()


class LocalCrew:
    """Stands in for `Crew`. An env that crashes or hangs takes the caller with it."""

    local = True
    spin = False
    method = "none"
    log_dir = None
    recipe = Recipe({}, {})

    def __init__(self, env_fns: Sequence[Callable]) -> None:
        self.links = [Link(0, range(len(env_fns)))]
        self.names: dict[int, str] = {}
        self._env_fns = env_fns
        self._worker: Worker | None = None

    def start(self) -> None:
        (link,) = self.links
        size = len(link.envs)
        go: Any = _Semaphore(self._serve, bool)
        done: Any = _Semaphore(lambda: None, lambda: link.answered < link.words[ch.SERVED])
        segment = Segment(None, ch.channel_bytes(size))
        link.connect(ch.Channel(segment, size, (go, done), (LocalMailbox(), LocalMailbox())))
        self._worker = Worker(link.channel, link.envs, self._env_fns, lambda: None, None)

    def _serve(self) -> None:
        assert self._worker is not None
        (link,) = self.links
        number = link.words[ch.SERVED]
        try:
            self._worker.serve()
        except BaseException:
            # Ctrl-C broke into the envs. None of the command's results can be trusted.
            if link.words[ch.SERVED] == number != link.words[ch.SENT]:
                self._worker.abandon(link.unanswered()[number - link.answered].envs)
            raise

    def take_wake(self, *_: Any) -> bool:
        return False

    def new_segment(self, size: int) -> Segment:
        return Segment(None, size)

    def process(self, link: Link) -> multiprocessing.process.BaseProcess | None:
        return None

    def cpus(self, link: Link) -> None:
        return None

    def inspect(self, link: Link) -> None:
        return None

    def close(self, timeout: float | None = None) -> None:
        worker, self._worker = self._worker, None
        if worker is not None and hasattr(worker, "slice"):
            worker.slice.close()
