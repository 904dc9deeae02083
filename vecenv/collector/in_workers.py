"""Rollouts in which each worker runs the policy for its own envs, and answers once at the end."""

import functools
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import numpy as np

from vecenv.collector.actor import unpacked
from vecenv.collector.nests import name_of
from vecenv.collector.rollout import Ends, Rollout, Task
from vecenv.errors import InvalidResult, VecEnvError
from vecenv.shm.channel import ACTIVITY, BUSY_NS, POLICY, activity
from vecenv.shm.rollouts import Arrays, Forms
from vecenv.shm.spaces import SpaceTree
from vecenv.shm.writer import Overflow
from vecenv.workers.stepper import Stepper

if TYPE_CHECKING:
    from vecenv.engine.core import Engine

_ALL = slice(None)


class InWorkers:
    """The caller's side of one rollout, which starts when this is made."""

    def __init__(self, engine: "Engine", task: Task, packed_actor: bytes) -> None:
        self._engine = engine
        self.can_go_on = True
        """False once `take` has been tried."""
        engine.roll_out(functools.partial(_roll_out, task, packed_actor), task.steps)

    def wait(self) -> None:
        """Return once the rollout is over. After an interrupt, call it again."""
        self._engine.wait()

    def take(self) -> tuple[Arrays, Ends]:
        """The arrays and the ends of all the envs. An env's or the policy's exception is raised."""
        self.can_go_on = False
        ends, parts = zip(*self._engine.collect_rollout(), strict=True)
        for part in parts[1:]:
            _require_alike(parts[0], part)
        arrays = {path: np.concatenate([part[path] for part in parts], 1) for path in parts[0]}
        finals = [each.observations for each in ends]
        return arrays, Ends(
            np.concatenate([each.steps for each in ends]),
            np.concatenate([each.envs for each in ends]),
            [info for each in ends for info in each.infos],
            None if None in finals else [*map(np.concatenate, zip(*finals, strict=True))],
        )


def _require_alike(first: Arrays, other: Arrays) -> None:
    for path in first | other:
        one, two = (
            f"{part[path].dtype} of shape {part[path].shape[2:]}" if path in part else "absent"
            for part in (first, other)
        )
        if one != two:
            raise InvalidResult(
                f"For each env, the policy's {name_of(path)} is {one} in one worker, and {two} in "
                "another."
            )


def _roll_out(task: Task, packed_actor: bytes, stepper: Stepper, ticket: int) -> Ends | None:
    """In a worker: take the steps that are not yet in its file. None means that it gave up.

    The file's progress counts half steps: the policy has acted, and then the results are stored.
    """
    context, file = stepper.context, stepper.file
    words, generators, restartable = context.words, context.generators, context.job.max_restarts
    notes = list(file.resume(ticket)) if context.job.restarts else []
    progress = file.progress if notes else 0

    seed = task.seed(context.ids.start, progress)
    generators.seed_policy(seed)
    generators.enter_policy()  # Unpickling may draw, and must leave the envs' streams alone.
    actor = unpacked(packed_actor, seed)
    trees = SpaceTree(stepper.plan.observation_space), SpaceTree(stepper.plan.action_space)
    allocate = functools.partial(_allocate, stepper, ticket)
    rollout = Rollout(task, actor, trees, context.ids, stepper.observations(), allocate)
    if notes:
        _catch_up(rollout, stepper, notes)

    for step in range(progress // 2, task.steps):
        if progress > 2 * step:  # An env may have taken this action, and ended its episode.
            actions = rollout.stored_actions(step)
        else:
            words[ACTIVITY], began = activity(POLICY), perf_counter_ns()
            generators.enter_policy()
            actions = rollout.act(step, _ALL)
            generators.leave_policy()
            words[BUSY_NS] += perf_counter_ns() - began
            file.progress = 2 * step + 1
        # Negative, since the tickets of commands are positive.
        if (results := stepper.step(-(ticket * task.steps + step), actions)) is None:
            return None
        if (endings := rollout.store(step, _ALL, results)) and restartable:
            file.note(endings)
        file.progress = 2 * step + 2
    return rollout.ends()


def _allocate(stepper: Stepper, ticket: int, forms: Forms) -> Arrays:
    try:
        arrays = stepper.file.begin(ticket, forms)
    except OSError as error:
        raise VecEnvError(
            f"There is no room in shared memory for the batch ({error}). Lower steps, or use "
            "fewer envs."
        ) from None
    if stepper.context.job.max_restarts:
        stepper.file.note(stepper.file.regions)
        stepper.file.note(stepper.overflow)
    return arrays


def _catch_up(rollout: Rollout, stepper: Stepper, notes: list[Any]) -> None:
    """Take over what a lost worker has left in the file."""
    stepper.file.regions, *others = notes
    rollout.adopt(stepper.file.views(stepper.file.regions))
    for note in others:
        if isinstance(note, Overflow):
            stepper.absorb(note)
        else:
            rollout.endings.update(note)
