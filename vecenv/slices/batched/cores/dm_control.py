"""`vecenv.envs.DMControlEnv`, with only the physics called per env, and the rest in NumPy."""

import sys
from itertools import chain
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from vecenv.shm.channel import ACTIVITY
from vecenv.slices.batched.batch import STEPPING, Batch, DictColumn
from vecenv.slices.batched.cores.core import Core
from vecenv.slices.batched.cores.dm_control_tasks import TASKS
from vecenv.slices.batched.layer import Objects, Unbatchable
from vecenv.slices.batched.sources import digest_of_all
from vecenv.slices.batched.watch import Snapshot, Watch

# What a step runs besides the methods that a domain's own two classes define.
_OF_TASK = ("before_step", "after_step", "get_termination")
_OF_PHYSICS = (
    "step", "_step_with_up_to_date_position_velocity", "set_control", "control", "position",
    "velocity",
)  # fmt: skip
_OF_REWARDS = ("tolerance", "_sigmoids")
_NOT_READ = frozenset({"_random", "_timeout_progress"})


class _Body(NamedTuple):
    """The parts of one env that a step touches."""

    model: Any
    data: Any
    ctrl: ndarray
    warnings: ndarray
    views: list[memoryview]


class DMControl(Core):
    kind = "dm_control"
    saving, cost = 30.0, 25.0

    def __init__(self, objects: Objects, inner: None, snapshot: Snapshot) -> None:
        first = next(iter(objects.values()))
        task, physics = type(first.task), type(first.physics)
        name = f"{task.__module__}.{task.__name__}"
        if name not in TASKS:
            raise Unbatchable(f"{name} has no batched form")
        form, digests = TASKS[name]
        of_task, of_physics = _methods(task, _OF_TASK), _methods(physics, _OF_PHYSICS)
        rewards = sys.modules["dm_control.utils.rewards"]
        code = *of_task.values(), *of_physics.values(), *map(vars(rewards).get, _OF_REWARDS)
        if (digest := digest_of_all(code)) not in digests.split():
            raise Unbatchable(
                f"{name} has other code than its batched form matches (digest {digest})"
            )
        for holder, names in ((task, of_task), (physics, of_physics), (rewards, _OF_REWARDS)):
            for each in names:
                snapshot.watcher.code.get(holder, each)
        self._of_task, self._of_physics = of_task.keys(), of_physics.keys()
        super().__init__(objects, inner, snapshot)
        if not self._is_unmodified(first, Watch()):
            raise Unbatchable(f"{name} has a method replaced, shows rewards or has no legacy_step")
        first.task.get_reward(first.physics)  # It raises if a setting makes no sense.

        self._task, self._mujoco = form(first.task), sys.modules["mujoco"]
        records = {self._record(instance.physics) for instance in objects.values()}
        if len(records) > 1:
            raise Unbatchable(f"{name} has models that differ between a worker's envs")
        (self._state,) = records
        self._bodies = {env: self._body(instance.physics) for env, instance in objects.items()}
        self._action_shape = first.action_space.shape
        rk4 = first.physics.model.opt.integrator == self._mujoco.mjtIntegrator.mjINT_RK4.value
        self._split, self._whole_steps = not rk4, first._frame_skip - (not rk4)

    def _is_unmodified(self, instance: Any, watch: Watch) -> bool:
        task, physics = instance.task, instance.physics
        return bool(
            self._of_task.isdisjoint(watch.attributes(task))
            and self._of_physics.isdisjoint(watch.attributes(physics))
            and watch.get(physics, "legacy_step")
            and not watch.get(task, "visualize_reward")
        )

    def _record(self, physics: Any) -> np.dtype:
        parts = self._task.parts(physics.data.ptr, physics.model.ptr)
        return np.dtype([(name, np.float64, part.shape) for name, part in parts.items()])

    def _body(self, physics: Any) -> _Body:
        model, data = physics.model.ptr, physics.data.ptr
        views = [part.data for part in self._task.parts(data, model).values()]
        counts = data.warning.number
        # The counts lie between other integers. With those they can be joined as bytes.
        span = (len(counts) - 1) * counts.strides[0] // counts.itemsize + 1
        warnings = np.lib.stride_tricks.as_strided(counts, (span,), (counts.itemsize,))
        return _Body(model, data, data.ctrl, warnings, views)

    def settings(self, instance: Any, watch: Watch) -> tuple:
        task, physics = instance.task, instance.physics
        classes = [f"{type(each).__module__}.{type(each).__name__}" for each in (task, physics)]
        parameters = [watch.get(task, name) for name in vars(task) if name not in _NOT_READ]
        frames, options = watch.get(instance, "_frame_skip"), physics.model.opt
        stepping = frames, int(watch.get(options, "integrator"))
        return *classes, *parameters, *stepping, self._is_unmodified(instance, watch)

    def held(self, instance: Any, watch: Watch) -> tuple:
        physics = watch.get(instance, "physics")
        return watch.get(instance, "task"), physics, watch.get(physics, "data").ptr

    def ready(self, instance: Any) -> bool:
        return type(instance._elapsed) is type(instance._limit) is int

    def together(self, batch: Batch, actions: ndarray) -> bool:
        if actions.shape[1:] != self._action_shape:
            return False
        ids, objects = batch.ids, self.objects
        bodies = [*map(self._bodies.__getitem__, ids)]
        models, datas, controls, warnings, views = zip(*bodies, strict=True)
        before = b"".join(warnings)
        self._simulate(batch, zip(ids, models, datas, controls, actions, strict=True))
        if b"".join(warnings) != before:
            self._check_warnings(batch, np.frombuffer(before, np.intc).reshape(len(ids), -1))

        state = ndarray(len(ids), self._state, bytearray().join(chain.from_iterable(views)))
        with np.errstate(all="ignore"):  # MuJoCo has warned of any number that is not finite.
            observations, rewards = self._task.finish(state)
        batch.observations, batch.rewards = DictColumn(observations), rewards.tolist()
        if batch.errors:
            batch.drop_failed()
        for env in batch.ids:
            instance = objects[env]
            instance._elapsed = elapsed = instance._elapsed + 1
            if elapsed >= instance._limit:
                batch.truncated.add(env)
        return True

    def _simulate(self, batch: Batch, rows: Any) -> None:
        """Run the physics. As in the suite, half of the next step follows, for the sensors."""
        mujoco, words = self._mujoco, batch.words
        split, whole_steps = self._split, self._whole_steps
        first_half, second_half, whole = mujoco.mj_step1, mujoco.mj_step2, mujoco.mj_step
        for env, model, data, ctrl, action in rows:
            words[ACTIVITY] = STEPPING + env
            ctrl[...] = action
            try:
                if split:
                    second_half(model, data)
                if whole_steps:
                    whole(model, data, whole_steps)
                first_half(model, data)
            except Exception as error:
                batch.errors[env] = error

    def _check_warnings(self, batch: Batch, before: ndarray) -> None:
        """Have each env's own check of MuJoCo's warnings raise or log for this step."""
        for env, earlier in zip(batch.ids, before, strict=True):
            warnings = self._bodies[env].warnings
            later, warnings[...] = warnings.copy(), earlier
            try:
                with self.objects[env].physics.check_invalid_state():
                    warnings[...] = later
            except Exception as error:
                batch.errors.setdefault(env, error)


def _methods(cls: type, inherited: tuple[str, ...]) -> dict[str, Any]:
    own = [name for name, item in vars(cls).items() if type(item) is FunctionType]
    return {name: getattr(cls, name) for name in sorted({*own, *inherited})}
