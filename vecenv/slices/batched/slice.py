"""Steps Gymnasium's MuJoCo envs with only the physics called per env, and the rest in NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from vecenv.shm.channel import ACTIVITY, STEP, activity
from vecenv.shm.messages import Call, Reset
from vecenv.shm.writer import ResultWriter
from vecenv.slices.batched.mujoco_tasks import TASKS, Task
from vecenv.slices.plain import PlainSlice
from vecenv.slices.protocol import Context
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


class BatchedSlice:
    """A `Slice`. The envs are real ones, with all their state, and their own code resets them.

    So the plain slice can take over at any step: for envs that are not known, for unusual actions,
    or after `set_attr` has made the envs differ from each other.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._plain = context, PlainSlice(context)
        self._instances = self._plain.envs.instances
        self._examined: list[Any] = []
        self._task: Task | None = None
        self._bodies: dict[int, _Body] = {}
        self._forces_due = False

    def build(self) -> None:
        self._plain.build()
        self._choose_path()

    def attach(self, out: ResultWriter, mode: AutoresetMode) -> None:
        self._out = out
        self._plain.attach(out, mode)
        self._episodes = self._plain.episodes

    def reset(self, arguments: Reset) -> None:
        self._plain.reset(arguments)

    def repeat(self, ids: Iterable[int]) -> None:
        self._plain.repeat(ids)

    def call(self, message: Call) -> None:
        if self._forces_due:  # Left out of the steps, but the call may look at them.
            self._forces_due = False
            for env, body in self._bodies.items():
                if body.data.time and env in self._instances:  # A reset leaves them zero.
                    self._add_forces(body.model, body.data)
        self._plain.call(message)
        self._choose_path()

    def close(self, stuck: int | None = None) -> None:
        self._plain.close(stuck)

    def _choose_path(self) -> None:
        self._examine()
        self._context.outbox.open().kind = "plain" if self._task is None else "mujoco"

    def _examine(self) -> None:
        self._examined, self._task = [*self._instances.values()], None
        layers = {env: _layers(instance) for env, instance in self._instances.items()}
        cores = [found[-1] for found in layers.values() if found]
        if len(cores) < len(self._context.ids) or not _can_match():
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
        if self._task is not None and self._examined != [*self._instances.values()]:
            self._choose_path()  # An env was rebuilt.
        if not (
            self._task is not None
            and type(actions) is np.ndarray
            and actions.dtype in _ACTION_DTYPES
            and actions.shape[1:] == self._action_shape
            and len(self._episodes.last) == len(self._context.ids)  # Every env has been reset.
        ):
            self._plain.step(ids, actions)
            return
        due, do_what_is_due = self._episodes.due, self._plain.do_what_is_due
        if due and not due.keys().isdisjoint(ids):
            running = [k for k, env in enumerate(ids) if not (env in due and do_what_is_due(env))]
            if running:
                self.step([ids[k] for k in running], actions.take(running, 0))
            return
        self._step_together(self._task, ids, actions)

    def step_timed(self, ids: Sequence[int], actions: Sequence[Any]) -> None:
        plain = self._plain
        if self._task is None:
            plain.step_timed(ids, actions)
        else:
            resetting, start = plain.reset_seconds, perf_counter()
            self.step(ids, actions)
            self._out.share_step_time(ids, perf_counter() - start - plain.reset_seconds + resetting)

    def _step_together(self, task: Task, ids: Sequence[int], actions: np.ndarray) -> None:
        out, words, physics, frames = self._out, self._context.words, self._physics, self._frames
        add_forces = self._add_forces if task.forces else None
        self._forces_due = not task.forces
        bodies = [*map(self._bodies.__getitem__, ids)]
        if self._context.job.log_dir:
            note_actions(map(self._plain.envs.runners.__getitem__, ids), actions)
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
        episodes = self._episodes
        episodes.last.update(zip(ids, observations))  # noqa: B905

        fallen = [] if terminated is None else [ids[k] for k in terminated.nonzero()[0].tolist()]
        ended = sorted({*fallen, *timed_out} - errors.keys()) if fallen or timed_out else []
        for env in ended:
            if episodes.same_step:
                k = ids.index(env)
                out.final(env, observations[k], {key: column[k] for key, column in info.items()})
            episodes.flag_end(env, env in fallen, env in timed_out)
        for env in ended if episodes.same_step else ():  # Only now: a crash here loses no end.
            self._plain.start_episode(env)
        for env, failure in errors.items():
            self._plain.step_failed(env, failure)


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
