"""Errors that name the node."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Sequence
from typing import TypeVar

from ray.exceptions import RayError, RayTaskError

from vecenv.errors import RemoteTraceback, StepTimeout, WorkerCrashed, WorkerLost
from vecenv.ray.hosts import Host
from vecenv.ray.link import NodeLink
from vecenv.ray.service import HEARTBEAT_SECONDS
from vecenv.ray.shard import CLEAN_START
from vecenv.shm.failures import Failure, _annotate, as_exception

SILENCE_SECONDS = HEARTBEAT_SECONDS + 4.0
"""What a node may take beyond a timeout: it has to end a stuck worker before it can reply."""

_Error = TypeVar("_Error", bound=BaseException)


def is_loss(cause: Exception) -> bool:
    """Whether Ray says that the actor, or its reply, is gone."""
    return isinstance(cause, RayError) and not isinstance(cause, RayTaskError)


def hosted(link: NodeLink) -> str:
    first, last = link.envs[0], link.envs[-1]
    return f"env {first}" if first == last else f"envs {first}-{last}"


def crash(link: NodeLink, cause: Exception, operation: str) -> WorkerCrashed:
    error = WorkerCrashed()
    _describe(error, link, "was lost", operation, f"Ray says: {str(cause).strip()}")
    return error


def timeout(link: NodeLink, silence: float, operation: str) -> StepTimeout:
    error = StepTimeout()
    option = "step_timeout" if link.running else "start_timeout"
    error.timeout = getattr(link.share.options, option)
    what = f"was silent for {silence:.0f} s ({option}={error.timeout:g} s)"
    _describe(error, link, what, operation, "It may be stopped, swapping or cut off.")
    return error


def _describe(error: WorkerLost, link: NodeLink, what: str, operation: str, hint: str) -> None:
    error.operation, error.worker = operation, link.share.workers[0]
    error.lost_env_ids = tuple(link.envs)
    who = "An actor"
    if link.found:
        error.pid = link.host.pid
        who = f"The actor on {link.host} (pid {error.pid})"
        located(error, link.host)
    when = "while idle" if operation == "idle" else f"in {operation}"
    error.args = (f"{who} {what} {when}; it hosted {hosted(link)}.\n{hint}",)


def located(error: _Error, host: Host) -> _Error:
    with contextlib.suppress(AttributeError):  # A frozen dataclass.
        error.node = host.node_id  # type: ignore[attr-defined]
    return error


def raised(failures: Sequence[Failure], host: Host, remedy: str = "") -> BaseException:
    """The exception of some envs, the first of which is on this host."""
    return located(as_exception(failures, f"Env {failures[0].env} is on {host}. {remedy}"), host)


def relayed(fatal: Exception | list[Failure], traceback: str, host: Host) -> BaseException:
    """What ended a node's engine."""
    if isinstance(fatal, list):
        return raised(fatal, host, CLEAN_START)
    error = copy.copy(fatal)
    if not isinstance(error, WorkerLost):  # That one names the node already.
        _annotate(error, f"Raised on {host}.")
        error.__cause__ = RemoteTraceback(traceback)
    return located(error, host)
