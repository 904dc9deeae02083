"""Rollouts in which the caller runs the policy, and asks the engine for each step."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from vecenv.collector.actor import Actor, unpacked
from vecenv.collector.rollout import Ends, Rollout, Task
from vecenv.engine.core import Engine
from vecenv.shm.results import Results
from vecenv.shm.rollouts import Arrays, Forms
from vecenv.shm.spaces import SpaceTree
from vecenv.slices.generators import PolicyGenerators


class InCaller:
    """One rollout, which runs during `wait`. `actor` may be packed.

    With `in_halves` the engine is a stream. The policy then acts for the even envs while the odd
    ones step, and the other way round, so every worker with two envs has one in each half.
    """

    def __init__(
        self, engine: Engine, task: Task, actor: Actor | bytes, observations: Any, in_halves: bool
    ) -> None:
        # Swapping the generators takes a tenth of a millisecond. Only envs in this process need it
        # to be done round each call of the policy.
        own, nothing = PolicyGenerators(task.seed(0, 0)), contextlib.nullcontext()
        self._round_all: contextlib.AbstractContextManager
        self._round_each: contextlib.AbstractContextManager
        self._round_all, self._round_each = (own, nothing) if engine.workers else (nothing, own)
        if isinstance(actor, bytes):
            with own:
                actor = unpacked(actor, task.seed(0, 0))
        spaces = engine.description.single_observation_space, engine.description.single_action_space
        trees, envs = (SpaceTree(spaces[0]), SpaceTree(spaces[1])), range(task.num_envs)
        self._engine, self._steps = engine, task.steps
        self._rollout = Rollout(task, actor, trees, envs, observations, _allocate)
        self._groups: list[tuple[slice, np.ndarray | None]] = [(slice(None), None)]
        if in_halves:
            self._groups = [(slice(k, None, 2), engine.everyone[k::2].copy()) for k in (0, 1)]
        self._turn = 0
        """Counts the turns so far. In each, one group's results are stored and it steps again."""
        self.can_go_on = True
        """False once an exception has broken into a turn, or into `take`."""

    def wait(self) -> None:
        """Run the rollout to its end. After an interrupt, call it again if it `can_go_on`."""
        with _held_interrupt() as interrupted, self._round_all:
            while self._turn < (self._steps + 1) * len(self._groups) and not interrupted:
                self.can_go_on = False
                step, group = divmod(self._turn, len(self._groups))
                self._take_turn(step, *self._groups[group])
                self._turn, self.can_go_on = self._turn + 1, True

    def _take_turn(self, step: int, rows: slice, envs: np.ndarray | None) -> None:
        if step:
            self._rollout.store(step - 1, rows, receive(self._engine, envs))
        if step < self._steps:
            with self._round_each:
                actions = self._rollout.act(step, rows)
            self._engine.step(actions, envs)

    def take(self) -> tuple[Arrays, Ends]:
        """The arrays and the ends of all the envs."""
        self.can_go_on = False
        return self._rollout.arrays, self._rollout.ends()


def receive(engine: Engine, envs: np.ndarray | None) -> Results:
    """Wait for the results of these envs of a stream, or with None for those of a batch."""
    if envs is None:
        engine.wait()
    results = engine.collect() if envs is None else engine.receive(None, envs)[1]
    engine.acknowledge(envs)
    return results


def _allocate(forms: Forms) -> Arrays:
    return {path: np.empty(*form) for path, form in forms.items()}


@contextlib.contextmanager
def _held_interrupt() -> Iterator[list[int]]:
    """Hold a first Ctrl-C back until the end, and note it in the list. A second one breaks in."""
    held: list[int] = []
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield held
        return

    def hold(number: int, frame: FrameType | None) -> None:
        held.append(number)
        if len(held) > 1:
            handler(number, frame)

    try:
        signal.signal(signal.SIGINT, hold)
        yield held
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(signal.SIGINT, None)
