"""The most steps a second that the cores can give, whatever the vector env."""

import contextlib
import multiprocessing
import pickle
import signal
from collections.abc import Callable, Iterator
from typing import Any

from vecenv.engine.placement import Assignment, place
from vecenv.pickling import dumps
from vecenv.simulators import SIMULATORS
from vecenv.system.cpus import pin, read_topology
from vecenv.tools.rounds import Round, random_actions, timed
from vecenv.workers.process_state import limit_threads


@contextlib.contextmanager
def limit(env_fn: Callable, num_envs: int) -> Iterator[Round]:
    """One bare pinned loop per core, over its share of the envs, that shares nothing."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    try:
        for assignment in place(read_topology(), num_envs).assignments:
            pipe, far_end = context.Pipe()
            process = context.Process(target=_bare_loop, args=(dumps(env_fn), assignment, far_end))
            with far_end:
                process.start()
            pipes.append(pipe)
            processes.append(process)

        def run(seconds: float) -> float:
            for pipe in pipes:
                pipe.send(seconds)
            return sum(pipe.recv() for pipe in pipes)

        yield run
    finally:
        for pipe in pipes:
            with pipe, contextlib.suppress(OSError):
                pipe.send(None)
        for process in processes:
            process.join(10)
            process.kill()
            process.join()
            process.close()


def _bare_loop(pickled: bytes, assignment: Assignment, pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if assignment.cpus:
        pin(assignment.cpus)
    for simulator in SIMULATORS:
        simulator.before_construction()
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(pickle.loads(pickled)()) for _ in assignment.envs]
        # As in a worker, or this would be no limit.
        limit_threads(1)
        for simulator in SIMULATORS:
            simulator.after_construction(in_worker=True)
        for seed, env in zip(assignment.envs, envs, strict=True):
            env.reset(seed=seed)
        actions = random_actions(envs[0].action_space, None)
        ended = [False] * len(envs)

        def advance() -> None:
            # A reset counts as a step, as it does under next-step autoreset.
            for i, env in enumerate(envs):
                if ended[i]:
                    env.reset()
                    ended[i] = False
                else:
                    _, _, terminated, truncated, _ = env.step(next(actions))
                    ended[i] = terminated or truncated

        run = timed(advance, len(envs))
        with contextlib.suppress(EOFError, OSError):
            while (seconds := pipe.recv()) is not None:
                pipe.send(run(seconds))
