"""The errors that vecenv raises where Gymnasium has none of its own."""


class VecEnvError(Exception):
    """The base of vecenv's own errors."""


class WorkerLost(VecEnvError):
    """What `WorkerCrashed` and `StepTimeout` have in common: a worker and its envs are gone."""

    env_id: int | None = None
    """The env that was running, or None if none was."""
    operation: str = "idle"
    """What the worker was doing: "start", "construction", "reset", "step", "call", "close",
    "idle", or in a `Collector` "policy".
    """
    worker: int = -1
    """The worker's index in `envs.workers`."""
    pid: int = -1
    stack: str = ""
    """The worker's Python stack, where one could be had."""
    lost_env_ids: tuple[int, ...] = ()
    """The other envs that the worker hosted."""
    recording: str | None = None
    """The file for `vecenv replay`, with `record_dir=`."""
    node: str | None = None
    """On a cluster, the id of the worker's node."""


class WorkerCrashed(WorkerLost):
    """A worker process died."""

    signal: str | None = None
    """The name of the signal that ended the worker, such as "SIGSEGV"."""
    exit_code: int | None = None
    """The worker's exit code, if no signal ended it."""


class StepTimeout(WorkerLost):
    """An env exceeded `step_timeout` or `start_timeout`, and its worker was ended."""

    timeout: float = 0.0
    """The limit that was exceeded, in seconds."""


class Deadlock(StepTimeout):
    """Every thread of a worker was waiting for another of its threads, so none could ever wake."""


class SlotOwnershipError(VecEnvError):
    """A call needs envs that the caller doesn't hold, or results that are not in flight."""


class InvalidResult(VecEnvError, ValueError):
    """An env returned something that could not be stored without damage."""


class RemoteTraceback(Exception):
    """Carries a worker's traceback, as the `__cause__` of an env's exception."""


class Terminated(BaseException):
    """Raised in a worker by SIGTERM, so that it leaves a stuck env and closes the others."""
