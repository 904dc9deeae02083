"""Where an engine's workers come from: forks of the script as it was, or fresh interpreters."""

import multiprocessing
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vecenv.engine.options import Options
from vecenv.engine.remedies import StartFresh
from vecenv.errors import VecEnvError
from vecenv.mirror.snapshot import Snapshot, Unpicklable, take_snapshot
from vecenv.monitor.stalls import callers_level
from vecenv.system import opengl
from vecenv.system.files import LINUX
from vecenv.system.spawning import Interpreter, Process, start_resource_tracker
from vecenv.system.template import Template, TemplateLost
from vecenv.workers.script import Script
from vecenv.workers.threads import limit_threads, use_thread_pools

_PROBE_SECONDS = 5.0  # An OpenMP that was told to spin never shows as a deadlock.


class Origin(NamedTuple):
    """How an engine starts each of its workers, and their replacements."""

    method: str
    """Either "fork" or "spawn"."""
    reason: str
    """Why that method was chosen, for `envs.workers`."""
    snapshot: Snapshot
    """What fresh workers and recordings get of the script."""
    template: Template | None = None
    """The process that starts the workers, or None if the parent does."""

    def start(self, target: Callable, arguments: tuple, name: str, fresh: Interpreter) -> Process:
        """Start a worker that runs `target(*arguments)`. A fork ignores `fresh`."""
        interpreter = None if self.method == "fork" else fresh
        if self.template:
            return self.template.start(target, arguments, name, interpreter)
        process = Process(target, arguments, name, interpreter)
        process.start()
        return process

    def close(self) -> None:
        self.snapshot.close()
        if self.template:
            self.template.close()


def choose(env_fns: Sequence[Callable], options: Options) -> Origin:
    """Decide how to start the workers: by forking, unless a fork is known not to serve.

    Copying a script's state into a fresh interpreter is never complete, and what it misses is
    silent. What a fork gets wrong is a deadlock or an error, and `Trial` then starts again.

    "forkserver" starts fresh interpreters too. The server is the caller's, so it may have run the
    script, and a signal to the whole job would end it.
    """
    start_resource_tracker()  # Or each fork would start its own.
    recorded = options.record_dir is not None
    reason = f'context="{options.context}"' if options.context else _reason_not_to_fork(options)
    try:
        if reason and options.context != "fork":
            return Origin("spawn", reason, take_snapshot(env_fns, fresh=True, recorded=recorded))
        snapshot = take_snapshot(env_fns, fresh=False, recorded=True) if recorded else Snapshot()
    except Unpicklable as problem:
        _allow_a_fork(problem, options)
        reason, snapshot = f"{reason}, but a factory cannot be pickled", Snapshot()
    try:
        return Origin("fork", reason or "the default on Linux", snapshot, Template(Script(env_fns)))
    except BaseException:
        snapshot.close()
        raise


def _reason_not_to_fork(options: Options) -> str | None:
    if not LINUX:
        return "the default on this system"
    if options.devices:
        return "devices= is given"
    if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        return "the script has started JAX"
    if opengl.has_started():
        return "the script has started OpenGL"
    if (options.threads or 1) > 1 and not _threads_run_in_a_fork(options.threads or 1):
        return "the script has started a pool of threads, and threads= is above 1"
    return None


def _threads_run_in_a_fork(threads: int) -> bool:
    """Try the libraries' thread pools in a fork. None tells whether it has started its pool."""
    fork = Template(threads)
    try:
        fork.run(limit_threads, timeout=_PROBE_SECONDS)
        fork.run(use_thread_pools, timeout=_PROBE_SECONDS)
    except TemplateLost:
        return False
    finally:
        fork.close()
    return True


def _allow_a_fork(problem: Unpicklable, options: Options) -> None:
    """Raise unless forking may stand in for a snapshot that failed, and warn if it is unsafe."""
    if options.record_dir is not None:
        raise ValueError(f"{problem}, and record_dir= has to store it.") from problem.__cause__
    can_fork = "fork" in multiprocessing.get_all_start_methods()
    remedy = "Create that object inside the factory"
    if can_fork:
        remedy += ', or pass context="fork"'
    if options.context or not can_fork:
        raise ValueError(f"{problem}. {remedy}.") from problem.__cause__
    if not LINUX:
        message = f"{problem}, so the workers are forked, which is unsafe on this system. {remedy}."
        warnings.warn(message, stacklevel=callers_level())


def prepare_forks(origin: Origin, options: Options, shared: bool, strict: bool) -> str | None:
    """Have the template do once what each fork would otherwise do.

    Args:
        shared: Whether any worker hosts several envs.
        strict: Whether each env may still be given a process, in place of a costly copy.

    Returns:
        A sign that envs need a process each, if their factories cannot be copied.
    """
    assert origin.template is not None
    try:
        origin.template.run(Script.prepare, options.threads or 1)
        if shared or options.restart_limit:
            sign = origin.template.run(Script.copy_captures, strict or not shared)
            return sign if shared else None
    except TemplateLost as problem:
        if options.context is None:
            raise StartFresh(str(problem)) from None
        raise VecEnvError(f'The envs cannot start: {problem}. Pass context="spawn".') from None
    return None


def fresh_instead(
    origin: Origin, reason: str, env_fns: Sequence[Callable] | None, options: Options
) -> Origin:
    """The origin of fresh workers, to replace that of forks which have failed.

    `env_fns` is None if the script may have changed. The template then takes the snapshot.
    """
    recorded = options.record_dir is not None
    try:
        if env_fns is not None:
            origin.close()
            return Origin("spawn", reason, take_snapshot(env_fns, fresh=True, recorded=recorded))
        assert origin.template is not None
        origin.snapshot.close()
        snapshot = Snapshot(*origin.template.run(_snapshot_in_the_template, recorded))
        return Origin("spawn", reason, snapshot, origin.template)
    except (Unpicklable, TemplateLost) as problem:
        raise VecEnvError(
            f"The envs cannot run in forks of your script: {reason}. Fresh workers could not be "
            f'started in their place. {problem}. Pass context="spawn", and create such objects '
            "inside the factory."
        ) from None


def _snapshot_in_the_template(script: Script, recorded: bool) -> tuple:
    script.kept_open = snapshot = take_snapshot(script.env_fns, fresh=True, recorded=recorded)
    return snapshot.recipe, snapshot.descriptors, snapshot.paths_on_disk
