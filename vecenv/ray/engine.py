"""The engine on a Ray cluster. `vecenv.engine.protocol.Engine` documents its methods."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.process import BaseProcess
from time import monotonic
from typing import Any

import numpy as np
from gymnasium.error import ClosedEnvironmentError, ResetNeeded
from gymnasium.vector import AutoresetMode

from vecenv.engine.description import ObservationMode, check_observation_mode
from vecenv.engine.options import Options
from vecenv.engine.protocol import ResetArguments, WorkerInfo
from vecenv.errors import WorkerLost
from vecenv.monitor.stats import Stats
from vecenv.pickling import unseal
from vecenv.ray import losses
from vecenv.ray.actor import MAX_CALLS
from vecenv.ray.commands import ASK_STATS, Commands, relayer, sealed
from vecenv.ray.fleet import Fleet
from vecenv.ray.link import NodeInfo, NodeLink, close_all
from vecenv.ray.messages import Call, Reset
from vecenv.ray.request import Request
from vecenv.shm.failures import Failure
from vecenv.shm.results import Results
from vecenv.shm.widths import ENV_ID, check_fits
from vecenv.system.signals import deferred_interrupts

_FRESH_SECONDS = 0.003  # So soon after a look, another that waits for nothing isn't worth its cost.

_Post = tuple[NodeLink, Any, bytes]
"""A node, the envs that a command is for, and the command."""


class ClusterEngine(Fleet):
    """`batch_size` is how many results of a stream are worth a message."""

    def __init__(
        self,
        request: Request,
        batch_size: int | None,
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
        super().__init__(request, env_fns, options, batch_size or len(env_fns))
        self._all = np.arange(self.num_envs)
        self._owners = np.repeat(range(len(self._links)), [len(k.envs) for k in self._links])
        self._sent = np.empty(self.num_envs, object)
        """Each env's latest reset or step, for a node that has to be given it again."""
        self._called: list[int] = []
        try:
            self._start(observation_mode, autoreset_mode, copy or stream)
        except BaseException:
            self.close(timeout=0.25)
            raise
        self._commands = Commands(self.description.single_action_space)
        self._ready_at = monotonic()

    @property
    def workers(self) -> list[WorkerInfo]:
        return [worker for link in self._links for worker in link.workers]

    @property
    def nodes(self) -> list[NodeInfo]:
        return [
            NodeInfo(link.host.node_id, link.host.address, link.envs, link.actor, link.host.pid)
            for link in self._links
        ]

    @property
    def processes(self) -> list[BaseProcess]:
        """None of the workers is a child of this process."""
        return []

    def reset(self, arguments: ResetArguments, stream: bool = False) -> None:
        self._check()
        relay, ticket = relayer("The options"), self.slots.new_ticket()
        shares = self._by_link(
            {
                env: (s, None if given is None else relay(given))
                for env, (s, given) in arguments.items()
            }
        )
        posts: list[_Post] = [
            (link, list(share if stream else link.envs), sealed(Reset(ticket, share, stream)))
            for link, share in shares
            if share or not stream
        ]
        self._submit(posts, ticket, None if stream else "reset")
        self._seeds.update({env: s for env, (s, _) in arguments.items() if s is not None})

    def step(self, actions: Any, envs: np.ndarray | None = None, together: bool = False) -> None:
        self._check()
        if envs is not None:
            self.slots.require_owned(envs)
        self._refuse_broken(envs)
        chosen = self._all if envs is None else envs
        leaves = self._commands.checked(actions, len(chosen), envs is not None)
        ticket, owners = self.slots.new_ticket(), self._owners[chosen]
        posts: list[_Post] = []
        for index in set(owners.tolist()):
            (rows,) = (owners == index).nonzero()
            ids = None if envs is None else envs[rows].tolist()
            command = self._commands.step(ticket, ids, leaves, rows, together)
            posts.append((self._links[index], chosen[rows], command))
        self._submit(posts, ticket, "step" if envs is None else None)

    def _refuse_broken(self, envs: np.ndarray | None) -> None:
        for link in self._links:
            if link.broken and (
                broken := link.broken if envs is None else link.broken.intersection(envs.tolist())
            ):
                raise ResetNeeded(
                    f"env {min(broken)} raised an exception and has not been reset since. "
                    "Reset it before the next step."
                )

    def call(self, calls: Mapping[int, tuple[Callable, tuple]], setting: str | None = None) -> None:
        self._check()
        relay, ticket = relayer("The arguments"), self.slots.new_ticket()
        shares = self._by_link({env: relay(call) for env, call in calls.items()})
        posts = [(link, None, sealed(Call(ticket, s, setting))) for link, s in shares if s]
        self._called = list(calls)
        self._submit(posts, ticket, "call")

    def _by_link(self, by_env: dict[int, Any]) -> list[tuple[NodeLink, dict[int, Any]]]:
        shares: list[dict[int, Any]] = [{} for _ in self._links]
        for env, value in by_env.items():
            shares[self._owners[env]][env] = value
        return list(zip(self._links, shares, strict=True))

    def _make_room(self, links: Sequence[NodeLink]) -> None:
        while any(len(link.replies) >= MAX_CALLS for link in links):
            self._listen(None)

    def _submit(self, posts: Sequence[_Post], ticket: int, pending: str | None) -> None:
        self._make_room([link for link, _, _ in posts])
        with deferred_interrupts():
            self.pending = pending
            for link in self._links:
                link.call = None  # One that Ctrl-C left unanswered is no longer waited for.
            for link, envs, command in posts:
                if envs is None:
                    link.call = ticket, command
                else:
                    self._tickets[envs], self._sent[envs] = ticket, command
                    if pending is None:
                        self.slots.claim(envs, ticket)
                if link.running:  # A replacement gets what is unanswered once it is ready.
                    link.send(command)

    def _unanswered(self, link: NodeLink) -> list[bytes]:
        commands = dict([link.call] if link.call else [])
        own = np.array(link.envs)
        for ticket in set(self._tickets[own].tolist()) - {0}:
            envs = own[self._tickets[own] == ticket].tolist()
            commands[ticket] = self._commands.narrowed(self._sent[envs[0]], envs)
        return [commands[ticket] for ticket in sorted(commands)] + [ASK_STATS] * link.owes_stats

    def _operation(self, link: NodeLink) -> str:
        if not link.running:
            return "start"
        if waiting := [env for env in link.envs if self._tickets[env]]:
            return "reset" if isinstance(unseal(self._sent[waiting[0]]), Reset) else "step"
        return "call" if link.call else "idle"

    def wait(self, timeout: float | None) -> bool:
        self._check()
        deadline = None if timeout is None else monotonic() + timeout
        while not self._answered():
            left = None if deadline is None else max(deadline - monotonic(), 0.0)
            self._listen(left)
            if left == 0:
                return self._answered()
        return True

    def _answered(self) -> bool:
        if self.pending == "call":
            return not any(link.call for link in self._links)
        return not self._tickets.any()

    def advance(self, missing: int, timeout: float | None) -> None:
        self._check()
        if missing:
            self._listen(timeout)
        elif monotonic() - self._listened > _FRESH_SECONDS:
            self._listen(0)

    def collect(self, envs: np.ndarray | None = None) -> Results:
        chosen = self._all if envs is None else envs
        if self._failures and (failed := sorted(self._failures.keys() & chosen.tolist())):
            remedy = "Reset it to go on."
            if self._options.on_failure == "restart":
                remedy = f"It was not rebuilt (max_restarts={self._options.restarts}). {remedy}"
            self.pending = None
            self.slots.release(np.array(failed))
            failures = [self._failures.pop(env) for env in failed]
            raise losses.raised(failures, self._link_of(failed[0]).host, remedy)
        return self._store.read(chosen)

    def collect_call(self) -> dict[int, Any]:
        returns = {env: self._returns[env] for env in self._called}
        self.pending = None
        self._returns.clear()
        for env, value in returns.items():
            if isinstance(value, WorkerLost):
                raise losses.located(copy.copy(value), self._link_of(env).host)
        if failures := [value for value in returns.values() if isinstance(value, Failure)]:
            raise losses.raised(failures, self._link_of(failures[0].env).host)
        return {env: unseal(value) for env, value in returns.items()}  # type: ignore[arg-type]

    def _link_of(self, env: int) -> NodeLink:
        return self._links[self._owners[env]]

    def stats(self) -> Stats:
        """This takes a round trip to each node, but waits for no env."""
        self._check()
        seconds, waited = monotonic() - self._ready_at, self._waited
        self._make_room(self._links)
        with deferred_interrupts():
            for link in self._links:
                link.owes_stats = True
                if link.running:
                    link.send(ASK_STATS)
        while any(link.owes_stats for link in self._links):
            self._listen(None)
        parts = [(link.stats, link.envs.start) for link in self._links if link.stats]
        by_env = (
            np.concatenate([getattr(stats, name)[first:] for stats, first in parts])
            for name in ("step_seconds", "reset_seconds", "resets")
        )
        workers = [worker for stats, _ in parts for worker in stats.workers]
        return Stats(
            seconds, 1 - waited / seconds, next(by_env), next(by_env), next(by_env), workers
        )

    def close(self, timeout: float | None = None) -> None:
        self._fatal = lambda: ClosedEnvironmentError("These envs were closed.")
        if self._finalizer.still_active():
            close_all(self._links, self._reservation, timeout)
            self._finalizer.cancel()
        vars(self).pop("_store", None)  # Its arrays may be held in Ray's object store.
