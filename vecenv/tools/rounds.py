"""Ways of stepping the same envs, each of which can be timed for a round."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import pickle
import signal
from collections.abc import Callable, Iterator
from copy import deepcopy
from time import perf_counter
from typing import Any

from gymnasium import Space
from gymnasium.vector.utils import batch_space

from vecenv.engine.placement import Assignment, place
from vecenv.pickling import dumps
from vecenv.simulators import SIMULATORS
from vecenv.system.cpus import pin, read_topology
from vecenv.workers.process_state import limit_threads

Round = Callable[[float], float]
"""Runs for about so many seconds, and returns env steps a second."""


def random_actions(single_space: Space, size: int | None) -> Iterator[Any]:
    """Seeded actions or batches of them, drawn beforehand so that sampling is not timed."""
    space = deepcopy(single_space) if size is None else batch_space(single_space, size)
    space.seed(0)
    return itertools.cycle([space.sample() for _ in range(1009 if (size or 1) < 1000 else 101)])


def timed(advance: Callable[[], Any], steps_each: int) -> Round:
    def run(seconds: float) -> float:
        calls, start = 0, perf_counter()
        while (elapsed := perf_counter() - start) < seconds or not calls:
            advance()
            calls += 1
        return calls * steps_each / elapsed

    return run


@contextlib.contextmanager
def stepping(envs: Any, seed: int | None = 0) -> Iterator[Round]:
    """For a vector env."""
    with contextlib.closing(envs):
        envs.reset(seed=seed)
        actions = random_actions(envs.single_action_space, envs.num_envs)
        yield timed(lambda: envs.step(next(actions)), envs.num_envs)


@contextlib.contextmanager
def pooling(pool: Any, num_envs: int, batch_size: int, **reset: Any) -> Iterator[Round]:
    """For anything with `send` and `recv`. No work stays in flight to disturb the next round."""
    with contextlib.closing(pool):
        actions = random_actions(pool.single_action_space, batch_size)
        pool.async_reset(**reset)
        batches = num_envs // batch_size
        held = [pool.recv()[4]["env_id"] for _ in range(batches)]

        def run(seconds: float) -> float:
            calls, start = batches, perf_counter()
            for ids in held:
                pool.send(next(actions), ids)
            while perf_counter() - start < seconds:
                pool.send(next(actions), pool.recv()[4]["env_id"])
                calls += 1
            held[:] = [pool.recv()[4]["env_id"] for _ in range(batches)]
            return calls * batch_size / (perf_counter() - start)

        yield run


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
