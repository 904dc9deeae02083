"""Steps Gymnasium's MuJoCo envs with only the physics called per env, and the rest in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from vecenv.shm.channel import ACTIVITY, STEP, activity
from vecenv.shm.messages import Call
from vecenv.slices.batched.mujoco_tasks import TASKS, Task
from vecenv.slices.plain import EnvSlice
from vecenv.storage.recording import note_actions

# A later Gymnasium may change a task, and NumPy 1 promotes scalars and arrays differently.
_MATCHED_GYMNASIUM = (("1", "2"), ("1", "3"), ("1", "4"))
_ACTION_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))
_SEEDING = ("_np_random", "_np_random_seed", "_ezpickle_args", "_ezpickle_kwargs")
_STEPPING = activity(STEP, 0)


class _Body(NamedTuple):
    """The parts of one env that a step touches."""

    model: Any
    data: Any
    ctrl: np.ndarray
    clock: Any
    """Its TimeLimit wrapper, or None."""
    locator: np.ndarray
    views: list[np.ndarray]


class MujocoSlice(EnvSlice):
    """The envs are real ones, with all their state, and Gymnasium's code resets and renders them.

    So the plain path can take over at any step: for unusual actions, or after `set_attr` has made
    the envs differ from each other.
    """

    _task: Task | None = None
    _examined = False
    _forces_due = False

    @property
    def kind(self) -> str:  # type: ignore[override]
        if not self._examined:
            self._examine()
        return "plain" if self._task is None else "mujoco"

    def _adopt(self, env: int, instance: Any) -> None:
        super()._adopt(env, instance)
        self._examined = False

    def call(self, message: Call) -> None:
        if self._forces_due:  # Left out of the steps, but the call may look at them.
            self._forces_due = False
            for env, body in self._bodies.items():
                if body.data.time and env in self.envs:  # A reset leaves them zero.
                    self._add_forces(body.model, body.data)
        before = self.kind
        super().call(message)
        self._examine()
        if self.kind != before:
            self.reply.kind = self.kind

    def _examine(self) -> None:
        self._examined, self._task = True, None
        layers = {env: _layers(instance) for env, instance in self.envs.items()}
        cores = [found[-1] for found in layers.values() if found]
        if len(cores) < len(self.ids) or not _can_match():
            return
        settings = _settings(cores[0])
        if settings is None or any(_settings(core) != settings for core in cores[1:]):
            return
        import mujoco

        self._physics, self._add_forces = mujoco.mj_step, mujoco.mj_rnePostConstraint
        task_class, version = TASKS[type(cores[0]).__module__]
        self._task = task = task_class(cores[0], version)
        self._bodies = {env: _body(task, found) for env, found in layers.items() if found}
        self._frames, self._action_shape = cores[0].frame_skip, (cores[0].model.nu,)
        self._columns: dict[np.dtype, Any] = {}
        if not task.exact:
            self._task = None

    def step(self, ids: Sequence[int], actions: Any) -> None:
        if not self._examined:
            self._examine()
        if not (
            self._task is not None
            and type(actions) is np.ndarray
            and actions.dtype in _ACTION_DTYPES
            and actions.shape[1:] == self._action_shape
            and len(self._last) == len(self.ids)  # Every env has been reset.
        ):
            super().step(ids, actions)
            return
        if self._due and not self._due.keys().isdisjoint(ids):
            running = [k for k, env in enumerate(ids) if not self._stepped_specially(env)]
            if running:
                self.step([ids[k] for k in running], actions.take(running, 0))
            return
        self._step_together(self._task, ids, actions)

    def _stepped_specially(self, env: int) -> bool:
        try:
            return env in self._due and self._step_specially(env)
        except Exception as error:
            self._step_failed(env, error)
            return True

    def step_timed(self, ids: Sequence[int], actions: Sequence[Any]) -> None:
        if self._task is None:
            super().step_timed(ids, actions)
        else:
            resetting, start = self._reset_seconds, perf_counter()
            self.step(ids, actions)
            self.out.share_step_time(ids, perf_counter() - start - self._reset_seconds + resetting)

    def _step_together(self, task: Task, ids: Sequence[int], actions: np.ndarray) -> None:
        out, words, physics, frames = self.out, self._words, self._physics, self._frames
        add_forces = self._add_forces if task.forces else None
        self._forces_due = not task.forces
        bodies = [*map(self._bodies.__getitem__, ids)]
        if self._job.log_dir:
            note_actions(map(self.runners.__getitem__, ids), actions)
        count, locators = len(bodies), [body.locator for body in bodies]
        before = task.locate(np.concatenate(locators).reshape(count, -1))
        views: list[np.ndarray] = []
        timed_out, errors = [], {}
        for env, (model, data, ctrl, clock, _, own), action in zip(ids, bodies, actions):  # noqa: B905
            words[ACTIVITY] = _STEPPING + env
            views += own
            ctrl[...] = action
            try:
                physics(model, data, frames)
                if add_forces:
                    add_forces(model, data)
            except Exception as error:
                errors[env] = error
            if clock is not None:
                clock._elapsed_steps = elapsed = clock._elapsed_steps + 1
                if elapsed >= clock._max_episode_steps:
                    timed_out.append(env)

        state = np.concatenate(views).reshape(count, -1)
        at = task.locate(np.concatenate(locators).reshape(count, -1))
        rewards, terminated, info = task.finish(state, at, (at - before) / task.dt, actions)
        observations = state[:, : task.width]
        first = ids[0]
        rows: Any = slice(first, first + count) if ids[-1] - first < count else np.array(ids)
        out.bank[0][rows] = observations
        out.reward_array[rows] = rewards
        out.infos.write_columns(ids, rows, info, self._columns, actions.dtype)
        self._last.update(zip(ids, observations))  # noqa: B905

        fallen = [] if terminated is None else [ids[k] for k in terminated.nonzero()[0].tolist()]
        for env in {*fallen, *timed_out} - errors.keys() if fallen or timed_out else ():
            if not self._same_step:
                self._flag_end(env, env in fallen, env in timed_out)
                continue
            k = ids.index(env)
            own_info = {key: column[k] for key, column in info.items()}
            try:
                self._end(env, observations[k], env in fallen, env in timed_out, own_info)
            except Exception as error:
                self._step_failed(env, error)
        for env, failure in errors.items():
            words[ACTIVITY] = _STEPPING + env
            self._step_failed(env, failure)


def _can_match() -> bool:
    known = tuple(gymnasium.__version__.split(".")[:2]) in _MATCHED_GYMNASIUM
    return known and hasattr(np, "vecdot")


def _layers(env: Any) -> list[Any] | None:
    """An env's layers, if they are only a stock task and what `gymnasium.make` puts round it."""
    layers = [env]
    for wrapper in (TimeLimit, OrderEnforcing, PassiveEnvChecker):
        if type(layers[-1]) is wrapper:
            layers.append(layers[-1].env)
    core = type(layers[-1])
    # An instance attribute that hides a method or property means that someone has changed it.
    patched = any(
        hasattr(getattr(type(layer), name, None), "__code__")
        for layer in layers
        for name in vars(layer)
    )
    return layers if core.__module__ in TASKS and not patched else None


def _settings(core: Any) -> list[Any] | None:
    """All that a task's formulas depend on, or None if some of it is not plain numbers."""
    model = core.model
    settings = [type(core), core.frame_skip, core.dt, core.init_qpos.tobytes()]
    settings += [model.body_mass.tobytes()] if type(core).__name__ == "HumanoidEnv" else []
    settings += [model.nq, model.nv, model.nu, model.nbody, model.ntendon]
    for name, value in vars(core).items():
        if name.startswith("_") and name not in _SEEDING:
            parts = value if type(value) in (tuple, list) else [value]
            if not all(type(part) in (bool, int, float, str, np.float64) for part in parts):
                return None
            settings.append((name, [(type(part), part) for part in parts]))
    return None if core.render_mode == "human" else settings


def _body(task: Task, layers: list[Any]) -> _Body:
    core = layers[-1]
    views = [view.reshape(-1) for view in task.observed(core.data) + task.extra(core.data)]
    clock = layers[0] if type(layers[0]) is TimeLimit else None
    return _Body(core.model, core.data, core.data.ctrl, clock, task.locator(core.data), views)
