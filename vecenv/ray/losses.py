"""The errors for a node that has died or fallen silent."""

from ray.exceptions import RayError, RayTaskError

from vecenv.engine.reports import name_moment, name_range
from vecenv.errors import StepTimeout, WorkerCrashed, WorkerLost
from vecenv.ray.link import NodeLink
from vecenv.ray.service import HEARTBEAT_SECONDS

SILENCE_SECONDS = HEARTBEAT_SECONDS + 4.0
"""What a node may take beyond a timeout: it has to end a stuck worker before it can answer."""


def is_loss(cause: Exception) -> bool:
    """Whether Ray says that the actor, or its answer, is gone."""
    return isinstance(cause, RayError) and not isinstance(cause, RayTaskError)


def crash(link: NodeLink, cause: Exception) -> WorkerCrashed:
    error = WorkerCrashed()
    _describe(error, link, "was lost", f"Ray says: {str(cause).strip()}")
    return error


def timeout(link: NodeLink, silence: float) -> StepTimeout:
    error = StepTimeout()
    option = "step_timeout" if link.running else "start_timeout"
    error.timeout = getattr(link.share.options, option)
    what = f"was silent for {silence:.0f} s ({option}={error.timeout:g} s)"
    _describe(error, link, what, "It may be stopped, swapping or cut off.")
    return error


def _describe(error: WorkerLost, link: NodeLink, what: str, hint: str) -> None:
    error.operation, error.worker = link.operation, link.share.workers[0]
    error.lost_env_ids = tuple(link.envs)
    who = "An actor"
    if link.found:
        error.pid, error.node = link.host.pid, link.host.location.node_id
        who = f"The actor on {link.host.location} (pid {error.pid})"
    when = name_moment(link.operation)
    error.args = (f"{who} {what} {when}; it hosted {name_range(link.envs)}.\n{hint}",)
