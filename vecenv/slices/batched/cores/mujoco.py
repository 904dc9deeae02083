"""Gymnasium's MuJoCo envs, with only the physics called per env, and the rest in NumPy."""

import sys
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from vecenv.shm.channel import ACTIVITY
from vecenv.slices.batched.batch import STEPPING, Batch
from vecenv.slices.batched.cores import mujoco_arms, mujoco_tasks
from vecenv.slices.batched.cores.core import Core
from vecenv.slices.batched.cores.mujoco_tasks import HalfCheetah, Holder, Outcome
from vecenv.slices.batched.layer import Objects, Unbatchable
from vecenv.slices.batched.parameters import Parameters, each_env
from vecenv.slices.batched.watch import Snapshot, Watch

TASKS = {
    f"gymnasium.envs.mujoco.{module}_v{version}": task
    for module, task in (mujoco_tasks.BY_MODULE | mujoco_arms.BY_MODULE).items()
    for version in (4, 5)
}
"""Each `MujocoTask`, by the module of Gymnasium's class."""

_ACTION_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
# The beginnings of the attributes that a step reads, and that must be the same in all the envs.
_OPTIONS = (
    "_exclude_current", "_include_c", "_include_qfrc", "_use_contact_forces", "_main_body",
    "_terminate_when_unhealthy", "_healthy_z", "_healthy_angle", "_healthy_state",
    "_contact_force_range", "_contact_cost_range",
)  # fmt: skip


class _Body(NamedTuple):
    """The parts of one env that a step touches."""

    model: Any
    data: Any
    ctrl: ndarray
    locators: list[memoryview]
    views: list[memoryview]


def _gather(views: list[memoryview], count: int) -> ndarray:
    """A row for each env. Joining the bytes takes a fraction of the time of np.concatenate."""
    joined = bytearray().join(views)
    return ndarray((count, len(joined) // (8 * count)), np.float64, joined)


class Mujoco(Core):
    kind = "mujoco"
    saving = 25.0

    def __init__(self, objects: Objects, inner: None, snapshot: Snapshot) -> None:
        super().__init__(objects, inner, snapshot)
        first = self.first
        module = next(cls.__module__ for cls in type(first).__mro__ if cls.__module__ in TASKS)
        self._task = TASKS[module](first, sys.modules[module])
        # To ask a model for its options takes longer than to read all the rest.
        holders = {env: Holder(each, each.model.opt) for env, each in objects.items()}
        read, name = self._task.read_parameters, type(first).__name__
        self._parameters = Parameters(holders, read, self.watcher, name)
        self._taken: tuple = ()
        """The parameters that the task was last given."""
        sizes = attrgetter("model.nq", "model.nv", "model.nu", "model.nbody", "model.ntendon")
        if not self._task.exact or len({*map(sizes, objects.values())}) > 1:
            raise Unbatchable(f"{name} has a model of another shape than Gymnasium's")
        self.cost = 28.0 if TASKS[module] is HalfCheetah else 20.0  # Its real step is the leanest.
        mujoco = sys.modules["mujoco"]
        self._physics, self._add_forces = mujoco.mj_step, mujoco.mj_rnePostConstraint
        self._bodies = {env: self._body(instance) for env, instance in objects.items()}
        self._action_shape = (first.model.nu,)
        # The types of the task's parameters decide those of its infos, with the actions' dtype.
        self._form = repr([module, self._parameters.types])
        self._needs_forces = self._task.forces or self.watcher.always
        self._forces_due: set[int] = set()

    def _body(self, instance: Any) -> _Body:
        task, data = self._task, instance.data
        views = [view.data for view in task.observed(data) + task.extra(data)]
        locators = [view.data for view in task.locators(instance.model, data)]
        return _Body(instance.model, data, data.ctrl, locators, views)

    def settings(self, instance: Any, watch: Watch) -> tuple:
        names = sorted(name for name in vars(instance) if name.startswith(_OPTIONS))
        return tuple(watch.get(instance, name) for name in names)

    def held(self, instance: Any, watch: Watch) -> tuple:
        return watch.get(instance, "model"), watch.get(instance, "data")

    def all_ready(self, instances: Iterable[Any]) -> bool:
        return True

    def review(self) -> None:
        self._parameters.of([*self.objects])

    def _give_parameters(self, ids: Sequence[int]) -> bool:
        """Give the task these envs' parameters. Returns False if their own code must step them."""
        parameters = self._parameters.of(ids)
        if parameters is not None and parameters is not self._taken:
            self._task.take(parameters)
            self._taken = parameters
        return parameters is not None

    def settle(self) -> None:
        while self._forces_due:
            body = self._bodies[self._forces_due.pop()]
            if body.data.time:  # A reset leaves them zero.
                self._add_forces(body.model, body.data)

    def together(self, batch: Batch, actions: ndarray) -> bool:
        if actions.dtype not in _ACTION_DTYPES or actions.shape[1:] != self._action_shape:
            return False
        task, ids, words = self._task, batch.ids, batch.words
        if not self._give_parameters(ids):
            return False
        physics = self._physics
        add_forces = self._add_forces if self._needs_forces else None
        if add_forces is None:
            self._forces_due.update(ids)
        bodies = [*map(self._bodies.__getitem__, ids)]
        count, locators = len(bodies), [view for body in bodies for view in body.locators]
        before = task.locate(_gather(locators, count))
        views: list[memoryview] = []
        rows = zip(ids, bodies, actions, each_env(task.given.frames))  # noqa: B905
        for env, (model, data, ctrl, _, own), action, frames in rows:
            words[ACTIVITY] = STEPPING + env
            views += own
            ctrl[...] = action
            try:
                physics(model, data, frames)
                if add_forces:
                    add_forces(model, data)
            except Exception as error:
                batch.errors[env] = error

        state = _gather(views, count)
        at = task.locate(_gather(locators, count))
        try:
            outcome = task.finish(state, at, task.motion(before, at), actions)
        except Exception:  # NumPy was told to raise, or a setting makes no sense.
            state = _gather(views, count)
            outcome = self._blame(batch, state, at, task.motion(before, at), actions)
        batch.rewards, terminated, batch.info_columns = outcome
        batch.observations = state[:, : task.width]
        batch.info_form = self._form, actions.dtype
        if terminated is not None:
            for row in terminated.nonzero()[0].tolist():
                batch.terminated.add(ids[row])
        if batch.errors:
            batch.drop_failed()
        return True

    def _blame(self, batch: Batch, *columns: ndarray) -> Outcome:
        """Find the envs that raise, so that they fail alone."""
        for row, env in enumerate(batch.ids):
            try:
                self._give_parameters([env])
                self._task.finish(*(column[[row]] for column in columns))
            except Exception as error:
                batch.errors.setdefault(env, error)
        if batch.errors.keys() >= {*batch.ids}:
            return np.zeros(len(batch.ids)), None, {}
        self._give_parameters(batch.ids)
        with np.errstate(all="ignore"):
            return self._task.finish(*columns)
