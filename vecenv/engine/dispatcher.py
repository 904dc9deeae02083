"""The engine on this machine. `vecenv.engine.protocol.Engine` documents its methods."""

from __future__ import annotations

import copy
import functools
import multiprocessing.util
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any

import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode

from vecenv.engine.description import ObservationMode, check_observation_mode
from vecenv.engine.link import Link
from vecenv.engine.options import Options
from vecenv.engine.orders import Orders, Posts
from vecenv.engine.protocol import ResetArguments, WorkerInfo
from vecenv.engine.supervisor import POLL_SECONDS, Supervisor
from vecenv.errors import VecEnvError, WorkerLost
from vecenv.monitor.observer import Observer
from vecenv.monitor.stats import Stats
from vecenv.pickling import unseal
from vecenv.shm import channel as ch
from vecenv.shm.board import Board
from vecenv.shm.buffers import HOME
from vecenv.shm.channel import PLAIN, PLAIN_BANK, REPLIED, SEEN, SENT, SERVED
from vecenv.shm.failures import Failure, as_exception
from vecenv.shm.results import Results
from vecenv.shm.widths import ENV_ID, check_fits

_ALL = slice(None)
_open: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


class Dispatcher(Supervisor):
    """With `copy=False`, a batch's observations are the shared arrays themselves."""

    def __init__(
        self,
        env_fns: Sequence[Callable],
        options: Options,
        autoreset_mode: AutoresetMode,
        observation_mode: ObservationMode = "same",
        *,
        copy: bool = True,
        stream: bool = False,
    ) -> None:
        check_fits("The number of envs", len(env_fns), ENV_ID)
        check_observation_mode(observation_mode)
        super().__init__(env_fns, options)
        self.pending: str | None = None
        self._copy = copy
        self._bank = HOME
        self._plain = False
        self._together = 0
        """The ticket of a streamed step that went out as a plain one."""
        self._closed = False
        self._orders = Orders(self._links, self._crew.local)
        self._pid = functools.partial(_pid, self._crew)
        self._observer = Observer(self._links, self._pid, self._waiter, self._crew.local)
        self._awaited: Sequence[Link] = self._links
        # At exit this runs before multiprocessing joins its children, which atexit cannot promise.
        # It does nothing in a forked child.
        self._finalizer = multiprocessing.util.Finalize(self, self._crew.close, exitpriority=20)
        try:
            self._start(observation_mode, autoreset_mode, lend=copy and not stream)
        except BaseException:
            self.close(timeout=0.25)
            raise
        self._tickets = self._buffers.tickets.view(self._buffers.dense.memory)
        self._board = Board(self._buffers.board.view(self._buffers.dense.memory))
        self._observer.start(self._buffers.timings.view(self._buffers.dense.memory))
        _open.add(self)

    @property
    def workers(self) -> list[WorkerInfo]:
        return [
            WorkerInfo(
                self._pid(link),
                self._crew.cpus(link),
                link.envs,
                self._reports[link.index].kind,
                link.restarts,
            )
            for link in self._links
            if not self._crew.local
        ]

    @property
    def processes(self) -> list[BaseProcess]:
        return [process for link in self._links if (process := self._crew.process(link))]

    def reset(self, arguments: ResetArguments, stream: bool = False) -> None:
        self._make_room()
        ticket = self.slots.new_ticket() if stream else 0
        bank = self._reader.free_bank()
        posts = self._orders.reset(arguments, bank, ticket)
        if self._options.restarts:
            self._seeds.update({env: s for env, (s, _) in arguments.items() if s is not None})
        if stream:
            self._submit(posts, None, bank, np.array(list(arguments), np.intp), ticket)
        else:
            self._submit(posts, "reset", bank)

    def step(self, actions: Any, envs: np.ndarray | None = None, together: bool = False) -> None:
        if self._fatal:
            raise self._fatal()
        if self._broken:
            self._refuse_broken(envs)
        if envs is not None:
            self._stream_step(actions, envs, together)
            self._observer.steps += len(envs)
            return
        self._observer.steps += self.num_envs
        slots, reader = self._buffers.actions, self._reader
        bank = reader.free_bank() if reader.lends else HOME
        if not slots.rewrite(actions) and (
            loose := slots.write(actions, _ALL, self.num_envs, False)
        ):
            self._submit(self._orders.loose_step(loose, bank), "step", bank)
            return
        try:
            self.pending, self._bank, self._plain = "step", bank, True
            for link in self._links:  # Link.post_plain, unrolled: every worker is waiting on this.
                words = link.words
                words[PLAIN_BANK] = bank
                words[PLAIN] = number = words[SENT]
                words[SENT] = number + 1
                link.post_go()
        except KeyboardInterrupt:
            self._submit_plain("step", bank)
            raise

    def _submit_plain(
        self, pending: str | None, bank: int, envs: Any = None, ticket: int = 0
    ) -> None:
        """As `_submit`, for a plain step."""
        try:
            self.pending, self._bank, self._plain, self._together = pending, bank, True, ticket
            if ticket:
                self.slots.claim(envs, ticket)
            for link in self._links:
                link.post_plain(bank)
        except KeyboardInterrupt:
            self._submit_plain(pending, bank, envs, ticket)
            raise

    def _stream_step(self, actions: Any, envs: np.ndarray, together: bool) -> None:
        self.slots.require_owned(envs)
        slots = self._buffers.actions
        unchanged = envs is self.slots.everyone and slots.rewrite(actions)
        loose = {} if unchanged else slots.write(actions, envs, len(envs), True)
        ticket = self.slots.new_ticket()
        if together and not loose:
            self._submit_plain(None, HOME, envs, ticket)
            return
        self._tickets[envs] = ticket
        self._submit(self._orders.stream_step(loose, envs, ticket), None, HOME, envs, ticket)

    def _refuse_broken(self, envs: np.ndarray | None) -> None:
        broken = self._broken if envs is None else self._broken.intersection(envs.tolist())
        if envs is not None:
            self.slots.require_owned(envs)
        if broken:
            raise ResetNeeded(
                f"env {min(broken)} raised an exception and has not been reset since. "
                "Reset it before the next step."
            )

    def _submit(
        self,
        posts: Posts,
        pending: str | None,
        bank: int,
        envs: np.ndarray | None = None,
        ticket: int = 0,
    ) -> None:
        """Send all the commands, even if Ctrl-C comes half way. Each line here can be repeated."""
        try:
            self.pending, self._bank, self._plain = pending, bank, False
            self._awaited = self._links
            if envs is not None:
                self.slots.claim(envs, ticket)
            for link, command in posts:
                link.post(command)
        except KeyboardInterrupt:
            self._submit(posts, pending, bank, envs, ticket)
            raise

    def wait(self, timeout: float | None) -> bool:
        if self._fatal:
            raise self._fatal()
        start = monotonic()
        if start > self._observer.next_review:
            self._observer.review()
        try:
            if not self._plain:
                return self._await(self._awaited, timeout)
            self._plain, self._awaited = False, self._links  # A second wait would find no tokens.
            if timeout is None:
                # Usually each worker finishes a plain step with nothing to say.
                for link in self._links:
                    take, words = link.take_done, link.words
                    if not (take(False) or self._waiter.wait(take, POLL_SECONDS)):
                        break
                    served = words[SERVED]
                    if served != words[SENT] or words[REPLIED] != words[SEEN]:
                        link.take(self._absorb)
                        break
                    link.answered = served
                else:
                    return True
            return self._await(self._links, timeout)
        finally:
            self._observer.waited += monotonic() - start

    def advance(self, missing: int, timeout: float | None) -> None:
        if self._together:
            self._awaited = self._links
            if missing and self.wait(timeout):
                self.slots.arrive_together(self._together, monotonic())
                self._together = 0
            return
        if self._fatal:
            raise self._fatal()
        links, start = self._links, monotonic()
        if missing:
            target = missing + sum([link.finished for link in links])
            self._board.ask(target)
            take_wake = self._crew.take_wake
            while take_wake(False):
                pass
            if sum([link.words[ch.FINISHED] for link in links]) < target:
                seconds = POLL_SECONDS if timeout is None else min(POLL_SECONDS, timeout)
                # A yield to a worker with a queue of work would cost a whole time slice.
                take_wake(True, seconds)
            self._board.ask(0)
            self._observer.waited += monotonic() - start
        for link in links:
            while link.take_done(False):
                link.take(self._absorb)
        # By the clock, since the other workers can keep the stream going while one is dead.
        if start > self._next_look:
            self._supervise()

    def _supervise(self) -> None:
        super()._supervise()
        if monotonic() > self._observer.next_review:
            self._observer.review()

    def stats(self) -> Stats:
        if self._closed:
            raise ClosedEnvironmentError("These envs were closed.")
        return self._observer.stats()

    def collect(self, envs: np.ndarray | None = None) -> Results:
        if self._failures:
            self._raise_failures(envs)
        return self._reader.read(
            None if envs is self.slots.everyone else envs, self._bank, self._copy
        )

    def _raise_failures(self, envs: np.ndarray | None) -> None:
        failed = sorted(self._failures if envs is None else self._failures.keys() & envs.tolist())
        if not failed:
            return
        remedy = "Reset it to go on."
        if self._options.on_failure == "restart":
            remedy = f"It was not rebuilt (max_restarts={self._options.restarts}). {remedy}"
        error = as_exception([self._failures[env] for env in failed], remedy)
        self.pending = None
        self.slots.release(np.array(failed))
        for env in failed:
            del self._failures[env]
        try:
            raise error
        finally:
            del error  # Or this frame and the error would keep each other, and the front, alive.

    def call(self, calls: Mapping[int, tuple[Callable, tuple]], setting: str | None = None) -> None:
        self._make_room()
        posts = self._orders.call(calls, setting)
        self._called = list(calls)
        self._submit(posts, "call", self._bank)
        self._awaited = [link for link, _ in posts]

    def collect_call(self) -> dict[int, Any]:
        returns = {env: self._returns[env] for env in self._called}
        self.pending = None
        self._returns.clear()
        for value in returns.values():
            if isinstance(value, WorkerLost):
                raise copy.copy(value)
        if failures := [value for value in returns.values() if isinstance(value, Failure)]:
            raise as_exception(failures)
        return {env: unseal(value) for env, value in returns.items()}  # type: ignore[arg-type]

    def _make_room(self) -> None:
        """Wait, in the rare case that abandoned work has piled up to fill a worker's rings."""
        if self._fatal:
            raise self._fatal()
        if full := [link for link in self._links if link.busy and not link.has_room()]:
            self._await(full, None)

    def close(self, timeout: float | None = None) -> None:
        self._fatal = lambda: ClosedEnvironmentError("These envs were closed.")
        self._closed = True
        _open.discard(self)
        self._observer.close()
        if self._finalizer.still_active():
            self._crew.close(timeout)
            self._finalizer.cancel()
        # The mappings go with the last view of them.
        for name in ("_reader", "_buffers", "_tickets", "_board"):
            vars(self).pop(name, None)


def _pid(crew: Any, link: Link) -> int:
    return getattr(crew.process(link), "pid", os.getpid())


def _before_fork() -> None:
    for dispatcher in list(_open):
        dispatcher._reader.retire_lent_banks()


def _disown_in_child() -> None:
    for dispatcher in list(_open):
        dispatcher._finalizer.cancel()
        dispatcher._fatal = lambda: VecEnvError(
            "These envs belong to the process that created them, and this is a fork of it."
        )
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_disown_in_child)
