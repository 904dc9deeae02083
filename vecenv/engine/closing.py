"""How long workers and their envs get to end."""

import multiprocessing.connection
import multiprocessing.util
import threading
from collections.abc import Sequence

from gymnasium.error import ClosedEnvironmentError

from vecenv.engine.launch import WorkerProcess
from vecenv.engine.link import Command, Link
from vecenv.shm.channel import ACTIVITY, CLOSE, CLOSING, read_activity
from vecenv.system.clock import running_time
from vecenv.system.usage import read_usage

_ASK_SECONDS = 3.0
_TERMINATE_SECONDS = 1.0
_BREAK_IN_SECONDS = 0.25  # A hung worker that has not begun to close by then is in native code.
_LONGEST_CLOSE_SECONDS = 600.0  # An endless loop looks like work too.
_WORKING_SHARE = 0.03  # Of one CPU.

Workers = Sequence[tuple[Link, WorkerProcess]]


def closed_error() -> BaseException:
    """The error for using closed envs. For a daemon thread at exit, one that ends it quietly."""
    is_main = threading.current_thread() is threading.main_thread()
    if multiprocessing.util.is_exiting() and not is_main:
        return SystemExit()
    return ClosedEnvironmentError("These envs were closed.")


def end_in_good_order(workers: Workers, timeout: float | None) -> list[int]:
    """Ask the workers to close, and then terminate them. Returns the envs that were cut short."""
    if timeout != 0:
        for link, _ in workers:
            link.words[CLOSING] = 1
            link.post(Command(CLOSE))
    if timeout is None:
        _wait_while_working(workers)
    elif timeout:
        _wait(workers, timeout, 0.0)
    interrupted = _closing_envs(workers)
    _terminate(workers, _TERMINATE_SECONDS, _TERMINATE_SECONDS if timeout is None else 0.0)
    return sorted({*interrupted, *_closing_envs(workers)})


def end_stuck(link: Link, worker: WorkerProcess) -> None:
    """Terminate a worker that hangs. Its other envs may yet be closed."""
    _terminate([(link, worker)], _BREAK_IN_SECONDS, _TERMINATE_SECONDS)


def _wait_while_working(workers: Workers) -> None:
    """Wait for as long as closing envs use a CPU: one that writes a video may take minutes."""
    deadline = running_time() + _LONGEST_CLOSE_SECONDS
    _wait(workers, _ASK_SECONDS - 1, _ASK_SECONDS - 1)
    while (running := _running(workers)) and running_time() < deadline:
        pids = [link.pid for link, _ in running if _closing_env(link) is not None]
        before, notes = read_usage(pids), _closing_envs(running)
        _wait(running, 1.0, _ASK_SECONDS - 1)
        used = [now.since(before[pid]) for pid, now in read_usage(pids).items()]
        working = any(each.cpu_seconds + each.queued_seconds > _WORKING_SHARE for each in used)
        if not working and set(_closing_envs(running)) <= set(notes):
            return


def _terminate(workers: Workers, seconds: float, per_env: float) -> None:
    for _, worker in _running(workers):
        assert worker.process is not None
        worker.process.terminate()
    _wait(workers, seconds, per_env)


def _wait(workers: Workers, seconds: float, per_env: float) -> None:
    """Give each worker `seconds` to exit, and `per_env` more whenever it closes another env."""
    deadlines = {link: running_time() + seconds for link, _ in workers}
    notes = {link: _closing_env(link) for link, _ in workers}
    while running := _running(workers):
        now = running_time()
        for link, _ in running:
            before, notes[link] = notes[link], _closing_env(link)
            if notes[link] not in (before, None):
                deadlines[link] = max(deadlines[link], now + per_env)
        if all(now >= deadlines[link] for link, _ in running):
            return
        _, worker = running[0]  # One at a time: Windows cannot wait for more than 63.
        assert worker.process is not None
        multiprocessing.connection.wait([worker.process.sentinel], 0.02)


def _running(workers: Workers) -> Workers:
    return [(link, worker) for link, worker in workers if not worker.has_ended()]


def _closing_env(link: Link) -> int | None:
    operation, env = read_activity(link.words[ACTIVITY])
    return env if operation == CLOSE else None


def _closing_envs(workers: Workers) -> list[int]:
    return [env for link, _ in _running(workers) if (env := _closing_env(link)) is not None]
