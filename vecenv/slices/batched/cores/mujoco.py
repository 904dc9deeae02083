"""Gymnasium's MuJoCo envs, with only the physics called per env, and the rest in NumPy."""

import sys
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from vecenv.shm.channel import ACTIVITY
from vecenv.slices.batched.batch import STEPPING, Batch
from vecenv.slices.batched.cores import mujoco_arms, mujoco_tasks
from vecenv.slices.batched.cores.core import Core
from vecenv.slices.batched.cores.mujoco_tasks import HalfCheetah, Outcome
from vecenv.slices.batched.layer import Unbatchable

TASKS = {
    f"gymnasium.envs.mujoco.{module}_v{version}": (task, version)
    for module, task in (mujoco_tasks.BY_MODULE | mujoco_arms.BY_MODULE).items()
    for version in (4, 5)
}
"""Each task and its version, by the module of Gymnasium's class."""

_ACTION_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
_SEEDING = ("_np_random", "_np_random_seed", "_ezpickle_args", "_ezpickle_kwargs")


class _Body(NamedTuple):
    """The parts of one env that a step touches."""

    model: Any
    data: Any
    ctrl: ndarray
    locator: memoryview
    views: list[memoryview]


def _gather(views: list[memoryview], count: int) -> ndarray:
    """A row for each env. Joining the bytes takes a fraction of the time of np.concatenate."""
    joined = bytearray().join(views)
    return ndarray((count, len(joined) // (8 * count)), np.float64, joined)


class Mujoco(Core):
    kind = "mujoco"
    saving = 25.0

    def __init__(self, objects: dict[int, Any], inner: Any, watched: bool) -> None:
        first = next(iter(objects.values()))
        # A task keeps each of its arguments in a private attribute.
        private = [name for name in vars(first) if name.startswith("_") and name not in _SEEDING]
        self._parameters = attrgetter("frame_skip", "model.opt.timestep", *private)
        self._weighs = type(first).__name__ == "HumanoidEnv"
        super().__init__(objects, inner, watched)

        task_class, version = TASKS[type(first).__module__]
        self._task = task_class(first, version)
        sizes = attrgetter("model.nq", "model.nv", "model.nu", "model.nbody", "model.ntendon")
        if not self._task.exact or len({*map(sizes, objects.values())}) > 1:
            raise Unbatchable(f"{type(first).__name__} has an unusual model")
        self.cost = 28.0 if task_class is HalfCheetah else 20.0  # Its real step is the leanest.
        mujoco = sys.modules["mujoco"]
        self._physics, self._add_forces = mujoco.mj_step, mujoco.mj_rnePostConstraint
        self._bodies = {env: self._body(instance) for env, instance in objects.items()}
        self._frames, self._action_shape = first.frame_skip, (first.model.nu,)
        # The types of the task's parameters decide those of its infos, with the actions' dtype.
        self._form = repr([task_class, version, *map(type, self._parameters(first))])
        self._needs_forces = self._task.forces or watched
        self._forces_due: set[int] = set()

    def _body(self, instance: Any) -> _Body:
        task, data = self._task, instance.data
        views = [view.data for view in task.observed(data) + task.extra(data)]
        return _Body(instance.model, data, data.ctrl, task.locator(data).data, views)

    def settings(self, instance: Any) -> tuple:
        masses = instance.model.body_mass.tobytes() if self._weighs else None
        return *self._parameters(instance), instance.init_qpos.tobytes(), masses

    def settle(self) -> None:
        while self._forces_due:
            body = self._bodies[self._forces_due.pop()]
            if body.data.time:  # A reset leaves them zero.
                self._add_forces(body.model, body.data)

    def together(self, batch: Batch, actions: ndarray) -> bool:
        if actions.dtype not in _ACTION_DTYPES or actions.shape[1:] != self._action_shape:
            return False
        task, ids, words = self._task, batch.ids, batch.words
        physics, frames = self._physics, self._frames
        add_forces = self._add_forces if self._needs_forces else None
        if add_forces is None:
            self._forces_due.update(ids)
        bodies = [*map(self._bodies.__getitem__, ids)]
        count, locators = len(bodies), [body.locator for body in bodies]
        before = task.locate(_gather(locators, count))
        views: list[memoryview] = []
        for env, (model, data, ctrl, _, own), action in zip(ids, bodies, actions):  # noqa: B905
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
                self._task.finish(*(column[[row]] for column in columns))
            except Exception as error:
                batch.errors.setdefault(env, error)
        if batch.errors.keys() >= {*batch.ids}:
            return np.zeros(len(batch.ids)), None, {}
        with np.errstate(all="ignore"):
            return self._task.finish(*columns)
