"""Turns a dead or stuck worker into an error that says what happened and what to do."""

import contextlib
import re
import signal
import time

from vecenv.engine.launch import WorkerProcess
from vecenv.engine.link import Link
from vecenv.engine.placement import Site
from vecenv.errors import Deadlock, StepTimeout, WorkerCrashed, WorkerLost
from vecenv.shm.channel import ACTIVITY, OPERATION_NAMES, read_activity
from vecenv.system.signals import ask_for_stack

_OWN_FRAME = re.compile(r'File ".*[/\\]vecenv[/\\](workers|slices|collector)[/\\]')


def crash(link: Link, worker: WorkerProcess, site: Site) -> WorkerCrashed:
    """Describe a worker that has died."""
    code = worker.exit_code()
    error = WorkerCrashed()
    hint = ""
    if code is None:
        what = "ended"
        hint = "Its exit code is lost: this process ignores SIGCHLD, or reaps its children itself."
    elif code < 0:
        error.signal = f"signal {-code}"
        with contextlib.suppress(ValueError):
            error.signal = signal.Signals(-code).name
        what = f"died of {error.signal}"
        if error.signal == "SIGKILL":
            hint = "SIGKILL often comes from the out-of-memory killer: see `dmesg`."
    else:
        error.exit_code = code
        what = f"exited with code {code}"
    _describe(error, link, worker, site, what, hint, link.words[ACTIVITY])
    return error


def stuck(
    error: StepTimeout,
    link: Link,
    worker: WorkerProcess,
    site: Site,
    option: str | None,
    activity: int,
) -> StepTimeout:
    """Describe a worker that is still alive. `option` names any timeout that has run out."""
    assert worker.leader is not None
    hint = f"If it is only slow, raise {option}."
    if read_activity(activity)[1] in link.envs[:-1]:
        hint += " If it waits for other envs, pass num_workers equal to the number of envs."
    if isinstance(error, Deadlock):
        hint = "All the worker's threads were waiting for each other."
    if worker.leader.is_stopped():
        hint = "The worker had been stopped, by SIGSTOP or a debugger."
    ask_for_stack(worker.leader.pid)
    _await_stack(worker)
    what = f"exceeded {option}={error.timeout:g} s" if option else "deadlocked"
    _describe(error, link, worker, site, what, hint, activity)
    return error


def _await_stack(worker: WorkerProcess) -> None:
    written = ""
    for _ in range(50):
        time.sleep(0.01)
        before, written = written, worker.stack()
        if written and written == before:
            return


def _describe(
    error: WorkerLost,
    link: Link,
    worker: WorkerProcess,
    site: Site,
    what: str,
    hint: str,
    activity: int,
) -> None:
    assert worker.process is not None
    operation, env = read_activity(activity)
    error.env_id, error.operation = env, OPERATION_NAMES[operation]
    error.worker, error.pid = site.first_worker + link.index, worker.process.pid or -1
    error.lost_env_ids = tuple(other for other in link.envs if other != env)
    error.stack = worker.stack().strip()
    who = f"worker {error.worker} (pid {error.pid})"
    if site.node:
        who, error.node = (
            f"worker {error.worker} (pid {error.pid} on {site.node})",
            site.node.node_id,
        )
    hosted, when = name_range(link.envs), name_moment(error.operation)
    if env is None:
        headline = f"{who} {what} {when}; it hosted {hosted}."
    else:
        name = f" ({link.names[env]})" if env in link.names else ""
        others = f"also hosted {hosted}" if error.lost_env_ids else "hosted no other env"
        headline = f"env {env}{name} {what} {when}; {who} {others}."
    error.args = ("\n".join(filter(None, [headline, _shown(error.stack), hint])),)


def name_range(envs: range) -> str:
    return f"env {envs[0]}" if len(envs) == 1 else f"envs {envs[0]}-{envs[-1]}"


def name_moment(operation: str) -> str:
    return {"idle": "while idle", "policy": "in the policy"}.get(operation, f"in {operation}")


def _shown(stack: str) -> str:
    """The env's part of a stack dump. A traceback, as after `sys.exit`, is shown whole."""
    threads = [block for block in stack.split("\n\n") if "most recent call first" in block]
    if not threads:
        return stack
    serving = next((block for block in threads if _OWN_FRAME.search(block)), threads[-1])
    frames = []
    for line in serving.splitlines():
        if _OWN_FRAME.search(line):
            break
        if line.startswith("  "):
            frames.append(line)
    return "\n".join(["Stack, innermost call first:", *frames]) if frames else ""


def add_advice(error: WorkerLost, advice: str) -> None:
    if advice:
        error.args = (f"{error}\n{advice}",)
