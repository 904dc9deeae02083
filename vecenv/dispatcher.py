"""The engine on this machine. `vecenv.engine.Engine` documents its methods."""

from __future__ import annotations

import copy
import math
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

from vecenv.description import ObservationMode, check_observation_mode
from vecenv.engine import ResetArguments, WorkerInfo
from vecenv.errors import VecEnvError, WorkerLost
from vecenv.options import Options
from vecenv.pickling import Kept, Sealed, dumps, seal_or_keep, unseal
from vecenv.readings import Readings, read_worker
from vecenv.shm import channel as ch
from vecenv.shm.actions import Loose
from vecenv.shm.board import Board
from vecenv.shm.buffers import HOME, Buffers
from vecenv.shm.channel import PLAIN, PLAIN_BANK, REPLIED, SEEN, SENT, SERVED
from vecenv.shm.results import Results
from vecenv.shm.widths import ENV_ID, check_fits
from vecenv.stalls import Monitor
from vecenv.stats import Stats, summarise
from vecenv.supervisor import POLL_SECONDS, Supervisor
from vecenv.workers.failures import Failure, as_exception
from vecenv.workers.kinds import kind_of
from vecenv.workers.link import Command, Link
from vecenv.workers.messages import Call, Reply, Reset, Step

_ALL = slice(None)
_REVIEW_SECONDS = 0.25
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
        self._waited, self._next_review = 0.0, math.inf
        self._reviewed = 0.0, 0
        self._steps = 0
        self._kind = kind_of(env_fns)
        self._awaited: Sequence[Link] = self._links
        self._bounds = np.array([link.envs.start for link in self._links] + [self.num_envs])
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
        self._ready_at = monotonic()
        this: Any = weakref.proxy(self)
        self._monitor = Monitor(lambda: this.readings())
        self._next_review = self._ready_at
        _open.add(self)

    def _build_command(self, link: Link, all_spaces: bool = False) -> Command:
        command = super()._build_command(link, all_spaces)
        return command._replace(message=command.message._replace(kind=self._kind))

    def _plan_buffers(self, mode: AutoresetMode, lend: bool) -> Buffers:
        return Buffers(
            super()._plan_buffers(mode, lend).plan._replace(num_workers=len(self._links))
        )

    def _absorb_reply(self, link: Link, command: Command, reply: Reply) -> None:
        if reply.kind:
            self._reports[link.index] = self._reports[link.index]._replace(kind=reply.kind)
        super()._absorb_reply(link, command, reply)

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
        seal = self._sealer("The options")
        shares = self._by_link(
            {
                env: (seed, None if options is None else seal(options))
                for env, (seed, options) in arguments.items()
            }
        )
        if self._options.restarts:
            self._seeds.update({env: s for env, (s, _) in arguments.items() if s is not None})
        if stream:
            ticket = self.slots.new_ticket()
            posts = [
                (link, Command(ch.RESET, HOME, ticket, np.array(list(share)), Reset(share)))
                for link, share in shares
                if share
            ]
            self._submit(posts, None, HOME, np.array(list(arguments), np.intp), ticket)
        else:
            bank = self._reader.free_bank()
            posts = [
                (link, Command(ch.RESET, bank, message=Reset(share))) for link, share in shares
            ]
            self._submit(posts, "reset", bank)

    def step(self, actions: Any, envs: np.ndarray | None = None, together: bool = False) -> None:
        if self._fatal:
            raise self._fatal()
        if self._broken:
            self._refuse_broken(envs)
        if envs is not None:
            self._stream_step(actions, envs, together)
            self._steps += len(envs)
            return
        self._steps += self.num_envs
        slots, reader = self._buffers.actions, self._reader
        bank = reader.free_bank() if reader.lends else HOME
        if not slots.rewrite(actions) and (
            loose := slots.write(actions, _ALL, self.num_envs, False)
        ):
            messages = self._loose_actions(loose, range(self.num_envs))
            posts = [(link, Command(ch.STEP, bank, message=m)) for link, m in messages.items()]
            self._submit(posts, "step", bank)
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
        messages = self._loose_actions(loose, envs.tolist()) if loose else {}
        self._tickets[envs] = ticket
        ascending = envs.copy()
        ascending.sort()
        cuts = ascending.searchsorted(self._bounds).tolist()
        posts = [
            (link, Command(ch.STEP, HOME, ticket, ascending[start:stop], messages.get(link)))
            for link, start, stop in zip(self._links, cuts, cuts[1:], strict=False)
            if start < stop
        ]
        self._submit(posts, None, HOME, envs, ticket)

    def _loose_actions(self, loose: Loose, envs: Sequence[int]) -> dict[Link, Step]:
        seal = seal_or_keep if self._crew.local else self._sealer("The actions")
        return {
            link: Step(
                None, {k: {e: seal(b[row]) for e, row in rows.items()} for k, b in loose.items()}
            )
            for link, rows in self._by_link({env: row for row, env in enumerate(envs)})
        }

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
        posts: list[tuple[Link, Command]],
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
        if start > self._next_review:
            self._review()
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
            self._waited += monotonic() - start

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
            self._waited += monotonic() - start
        for link in links:
            while link.take_done(False):
                link.take(self._absorb)
        # By the clock, since the other workers can keep the stream going while one is dead.
        if start > self._next_look:
            self._supervise()

    def _supervise(self) -> None:
        super()._supervise()
        if monotonic() > self._next_review:
            self._review()

    def _review(self) -> None:
        self._next_review = monotonic() + _REVIEW_SECONDS
        busy = max(link.words[ch.BUSY_NS] for link in self._links) / 1e9
        served = self._links[0].words[SERVED]
        if served > self._reviewed[1]:
            self._waiter.expect(max(0, busy - self._reviewed[0]) / (served - self._reviewed[1]))
        self._reviewed = busy, served
        self._monitor.look()

    def stats(self) -> Stats:
        return summarise(self.readings(), self._monitor.origins)

    def readings(self) -> Readings:
        if self._closed:
            raise ClosedEnvironmentError("These envs were closed.")
        workers = [read_worker(link, self._pid(link)) for link in self._links]
        waited = sum(w.busy_seconds for w in workers) if self._crew.local else self._waited
        timings = self._buffers.timings.view(self._buffers.dense.memory).T.copy()
        step_seconds, timed_steps, reset_seconds, resets = timings
        elapsed = monotonic() - self._ready_at
        return Readings(
            elapsed, waited, step_seconds, timed_steps, reset_seconds, resets, workers, self._steps
        )

    def _pid(self, link: Link) -> int:
        return getattr(self._crew.process(link), "pid", os.getpid())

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
        seal = self._sealer("The arguments")
        self._called = list(calls)
        shares = self._by_link({env: seal(call) for env, call in calls.items()})
        posts = [(link, Command(ch.CALL, message=Call(s, setting))) for link, s in shares if s]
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

    def _by_link(self, by_env: dict[int, Any]) -> list[tuple[Link, dict[int, Any]]]:
        shares: list[dict[int, Any]] = [{} for _ in self._links]
        owners = self._bounds.searchsorted(list(by_env), "right").tolist()
        for owner, (env, value) in zip(owners, by_env.items(), strict=True):
            shares[owner - 1][env] = value
        return list(zip(self._links, shares, strict=True))

    def _sealer(self, what: str) -> Callable[[Any], Sealed]:
        """Pickles each object once, and before anything is sent."""
        sealed: dict[int, tuple[Sealed, Any]] = {}

        def seal(value: Any) -> Sealed:
            if id(value) not in sealed:
                try:
                    sealed[id(value)] = Kept(value) if self._crew.local else dumps(value), value
                except Exception as error:
                    raise TypeError(
                        f"{what} cannot be pickled: {error}. Nothing was sent."
                    ) from error
            return sealed[id(value)][0]

        return seal

    def close(self, timeout: float | None = None) -> None:
        self._fatal = lambda: ClosedEnvironmentError("These envs were closed.")
        self._closed = True
        _open.discard(self)
        if self._finalizer.still_active():
            self._crew.close(timeout)
            self._finalizer.cancel()
        # The mappings go with the last view of them.
        for name in ("_reader", "_buffers", "_tickets", "_board"):
            vars(self).pop(name, None)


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
