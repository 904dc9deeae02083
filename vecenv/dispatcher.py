"""The engine on this machine. `vecenv.engine.Engine` documents its methods."""

from __future__ import annotations

import copy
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
from vecenv.pickling import Kept, Sealed, dumps, unseal
from vecenv.shm import channel as ch
from vecenv.shm.actions import Loose
from vecenv.shm.buffers import HOME
from vecenv.shm.channel import PLAIN, PLAIN_BANK, REPLIED, SEEN, SENT, SERVED
from vecenv.shm.results import Results
from vecenv.shm.widths import ENV_ID, check_fits
from vecenv.supervisor import POLL_SECONDS, Supervisor
from vecenv.workers.failures import Failure, as_exception
from vecenv.workers.link import Command, Link
from vecenv.workers.messages import Call, Reset, Step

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
        _open.add(self)

    @property
    def workers(self) -> list[WorkerInfo]:
        return [
            WorkerInfo(
                getattr(self._crew.process(link), "pid", os.getpid()),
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

    def step(self, actions: Any, envs: np.ndarray | None = None) -> None:
        if self._fatal:
            raise self._fatal()
        if self._broken:
            self._refuse_broken(envs)
        if envs is not None:
            self._stream_step(actions, envs)
            return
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
            if not self._crew.local:
                self.pending, self._bank, self._plain = "step", bank, True
                for link in self._links:
                    link.post_plain(bank)
            raise

    def _stream_step(self, actions: Any, envs: np.ndarray) -> None:
        self.slots.require_owned(envs)
        loose = self._buffers.actions.write(actions, envs, len(envs), True)
        messages = self._loose_actions(loose, envs.tolist()) if loose else {}
        ticket = self._tickets[envs] = self.slots.new_ticket()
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
        seal = self._sealer("The actions")
        rows = self._by_link({env: row for row, env in enumerate(envs)})
        return {
            link: Step(
                None,
                seal(
                    {
                        k: {env: batch[row] for env, row in share.items()}
                        for k, batch in loose.items()
                    }
                ),
            )
            for link, share in rows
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
        if not self._plain:
            return self._await(self._awaited, timeout)
        if timeout is None:
            self._plain, self._awaited = False, self._links  # A second wait would find no tokens.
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

    def advance(self, missing: int, timeout: float | None) -> None:
        if self._fatal:
            raise self._fatal()
        links, take_wake = self._links, self._crew.take_wake
        if missing:
            # If `missing` results come from k workers, one of them sends at least this many. Waking
            # no sooner spares the worker that shares a core with the parent.
            share = -(-missing // max(1, sum(link.busy for link in links)))
            for link in links:
                link.words[ch.WAKE_AT] = link.finished + share
            while take_wake(False):
                pass
            if all(link.words[ch.FINISHED] < link.words[ch.WAKE_AT] for link in links):
                seconds = POLL_SECONDS if timeout is None else min(POLL_SECONDS, timeout)
                self._waiter.wait(take_wake, seconds)
        for link in links:
            while link.take_done(False):
                link.take(self._absorb)
        # By the clock, since the other workers can keep the stream going while one is dead.
        if monotonic() > self._next_look:
            self._supervise()

    def collect(self, envs: np.ndarray | None = None) -> Results:
        if self._failures:
            self._raise_failures(envs)
        return self._reader.read(envs, self._bank, self._copy)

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
        _open.discard(self)
        if self._finalizer.still_active():
            self._crew.close(timeout)
            self._finalizer.cancel()
        # The mappings go with the last view of them.
        for name in ("_reader", "_buffers", "_tickets"):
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
