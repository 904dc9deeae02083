"""What EnvPool's Gymnasium and dm_env flavours share: its way of sending and receiving."""

import copy
import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from vecenv.engine.options import Options
from vecenv.engine.protocol import EngineConfig
from vecenv.envpool import upgrading
from vecenv.envpool.evaluating import EnvPoolStack
from vecenv.envpool.settings import PoolSettings
from vecenv.envpool.spec import EnvSpec, unpack_action
from vecenv.errors import SlotOwnershipError, VecEnvError
from vecenv.fronts.arguments import EnvChoice, EnvIds, reset_arguments
from vecenv.fronts.base import Front
from vecenv.fronts.infos import bare_columns, vector_info
from vecenv.shm.widths import ENV_ID
from vecenv.validation import require
from vecenv.workers.calls import call_or_read

_ONE, _REWARD = np.ones((), np.int32), np.dtype(np.float32)


class Rows(NamedTuple):
    """Results with EnvPool's dtypes and keys, before a flavour arranges them."""

    env_id: np.ndarray
    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info: dict[str, Any]
    elapsed_step: np.ndarray
    first: np.ndarray
    """Marks the rows that come from a reset."""


class EnvPool(Front):
    """A pool of one task's envs. An env that ends is reset by its next step.

    With `batch_size` below `num_envs`, `recv` returns the first envs to finish. Otherwise it
    returns all that were sent, in that order.
    """

    _evaluation_stack = EnvPoolStack

    def __init__(self, settings: PoolSettings) -> None:
        num_envs = settings.num_envs
        self.config = settings.config
        self.is_async = settings.batch_size < num_envs
        self.render_mode = settings.render_mode
        self._settings, self._task = settings, settings.task
        vars(self).update(self._task.functions)

        keywords = dict(settings.engine_options)
        ordered = keywords.pop("ordered", False)
        config = EngineConfig(
            Options.from_keywords(keywords),
            AutoresetMode.NEXT_STEP,
            batch_size=settings.batch_size,
            ordered=ordered,
        )
        self._start([settings.env_fn(index) for index in range(num_envs)], config)
        self.spec: Any = EnvSpec(settings, *self._engine.description[:2])
        space = self.spec.action_space
        self._action_form = None if space.shape is None else (space.dtype, space.shape)

        self._all = self._engine.everyone
        self._ids = EnvIds(self._all)
        self._saved_as = f"{type(self).__name__} of {self._task.id}"
        self._unstarted = dict(enumerate(settings.seeds))  # By env, a seed not yet used.
        self._next_step = np.zeros(num_envs, np.int32)  # Each env's next `elapsed_step`.
        self._sent: list[np.ndarray] = []
        """The envs of each `send`, which order a synchronous `recv`. Some may not be in flight."""

    def async_reset(self) -> None:
        """Start a reset of all envs, dropping what they have in flight. `recv` returns it."""
        self._sent = [] if self.is_async else [self._all]
        self._reset_envs(self._all)

    def reset(self, env_id: EnvChoice = None) -> Any:
        """Reset these envs, or all, and return their rows; if asynchronous, the next batch."""
        return self._as_reset(self._reset(self._chosen(env_id)), self._settings.reset_returns_info)

    def _reset(self, envs: np.ndarray) -> Any:
        if not len(envs):
            self._require_open("reset")
            return self._receive(None, None) if self.is_async else self._no_rows()
        if not self.is_async:
            others = (sent[~np.isin(sent, envs)] for sent in self._sent)
            self._sent = [*(sent for sent in others if len(sent)), envs]
        self._reset_envs(envs)
        batch = self._receive(None if self.is_async else envs, None)
        del self._sent[-1:]
        return batch

    def send(self, action: Any, env_id: EnvChoice = None) -> None:
        """Start a step. An env that was never reset is reset instead.

        Args:
            action: A row for each env, which is cast to the space's dtype. EnvPool's form
                `{"action": ..., "env_id": ...}` is also accepted.
            env_id: The envs to step. The default is all.

        Raises:
            SlotOwnershipError: One of the envs is in flight. None is stepped.
        """
        if isinstance(action, dict) and self._action_form:
            action, env_id = unpack_action(action, env_id)
        if self.closed:
            self._require_open("send")
        envs = self._all if env_id is None else self._ids.check(env_id)
        action = self._cast(action, len(envs))
        if not self.is_async:
            self._sent.append(envs)
        if self._unstarted:
            self._send_or_reset(action, envs)
        else:
            self._engine.step(action, envs)

    def recv(
        self, timeout: float | None = None, *, reset: bool = False, return_info: bool = True
    ) -> Any:
        """Wait for the next batch, and return it.

        Args:
            timeout: The most seconds to wait.
            reset: Whether to return the batch in the form that `reset` does.
            return_info: Whether that form includes the info, under `legacy_api=True`.

        Raises:
            multiprocessing.TimeoutError: The time has run out. The batch can be waited for again.
            SlotOwnershipError: Too few envs are in flight.
        """
        if type(timeout) is bool:
            raise TypeError(f"recv's first argument is a timeout. Write recv(reset={timeout}).")
        if reset:
            return self._as_reset(self.recv(timeout), return_info)
        if self.closed:
            self._require_open("recv")
        if self.is_async:
            return self._receive(None, timeout)
        sent = self._sent
        if len(sent) != 1:  # A send that was refused may have named an env again.
            ids = dict.fromkeys(env for envs in sent for env in envs.tolist())
            sent = [np.array(list(ids), np.intp)]
        if not len(envs := self._engine.those_in_flight(sent[0])):
            raise SlotOwnershipError("recv() has no env in flight. Call async_reset() or send().")
        batch = self._receive(envs, timeout)
        self._sent = []
        return batch

    def step(self, action: Any, env_id: EnvChoice = None) -> Any:
        """`send`, then `recv`."""
        self.send(action, env_id)
        return self.recv()

    def render(self, env_ids: EnvChoice = None, camera_id: int | None = None) -> Any:
        """The screens of these envs, or of env `render_env_id`, as (envs, height, width, 3)."""
        if self.render_mode is None:
            raise RuntimeError("render() needs a pool made with render_mode='rgb_array'.")
        if camera_id is not None:
            raise ValueError("vecenv does not support camera_id; pass render_camera_id to make.")
        chosen = self._settings.render_env_id if env_ids is None else env_ids
        call: Any = call_or_read, ("render", (), {})
        return np.stack(self._run("render", dict.fromkeys(self._chosen(chosen).tolist(), call)))

    def seed(self, seed: object = None) -> None:
        """Only warn, as EnvPool does: seeds are given to `make`."""
        warnings.warn("seed() is ignored, as in EnvPool; pass seed to make.", stacklevel=2)

    def xla(self) -> Any:
        """`(handle, recv, send, step)`: functions that JAX can trace, and that run in order."""
        require("jax", "jax")
        from vecenv.envpool.xla import xla_functions

        return xla_functions(self, self._no_rows(), self._settings.batch_size)

    @property
    def all_env_ids(self) -> np.ndarray:
        """The ids of all the envs, from 0."""
        return self._all.astype(ENV_ID)

    def __len__(self) -> int:
        return len(self._all)

    def __repr__(self) -> str:
        sizes = f"num_envs={len(self)}, batch_size={self._settings.batch_size}"
        return f"{type(self).__name__}({self._task.id!r}, {sizes})"

    def _present(self, batch: Rows) -> Any:
        """Arrange a batch as this flavour's `step` returns it."""
        raise NotImplementedError

    def _as_reset(self, presented: Any, return_info: bool) -> Any:
        """The part of a step's results that a reset returns."""
        return presented

    def _no_rows(self) -> Any:
        """A step's results for no env: every key, dtype and shape, and nothing else."""
        batch = self._empty_batch
        return self._present(batch._replace(observations=copy.copy(batch.observations)))

    @functools.cached_property
    def _empty_batch(self) -> Rows:
        task, space = self._task, self._engine.description.single_observation_space
        observations = create_empty_array(space, 0)
        ids, flags, rewards = np.zeros(0, ENV_ID), np.zeros(0, bool), np.zeros(0, np.float32)
        info = task.infos({}, observations, rewards, flags)
        if self._settings.may_restart:
            info["restarted"] = flags
        return Rows(ids, task.observations(observations), rewards, flags, flags, info, ids, flags)

    def _identity(self) -> dict[str, Any]:
        return {**super()._identity(), "batch size": self._settings.batch_size}

    def _load(self, content: dict[str, Any], strict: bool | None) -> Any:
        if content["version"] > 1:
            return super()._load(content, strict)
        try:
            return super()._load(upgrading.upgraded(self._task, content, self._identity()), strict)
        except VecEnvError as error:
            if advice := upgrading.advice(self._task):
                raise VecEnvError(f"{error}{advice}") from None
            raise

    def _own_state(self) -> dict[str, Any]:
        return {**super()._own_state(), "steps": (self._unstarted, self._next_step, self._sent)}

    def _resume(self, own: dict[str, Any], observations: Any) -> Any:
        self._unstarted, self._next_step, self._sent = own["steps"]
        return self._task.observations(super()._resume(own, observations))

    def _chosen(self, env_id: EnvChoice) -> np.ndarray:
        return self._all if env_id is None else self._ids.check(env_id)

    def _cast(self, action: Any, count: int) -> Any:
        if self._action_form is None:
            return action
        dtype, shape = self._action_form
        if type(action) is not np.ndarray or action.dtype is not dtype:
            action = np.asarray(action, dtype)
        if action.shape != (count, *shape):
            raise ValueError(
                f"The actions of {count} env(s) must have shape {(count, *shape)}; "
                f"found {action.shape}. None was sent."
            )
        return action

    def _send_or_reset(self, action: Any, envs: np.ndarray) -> None:
        """Step those of these envs that have been reset before, and reset the others."""
        started = np.array([env not in self._unstarted for env in envs.tolist()], bool)
        if started.all():
            self._engine.step(action, envs)
            return
        if started.any():
            space = self.spec.action_space
            actions = iterate(batch_space(space, len(envs)), action)
            kept = [each for each, keep in zip(actions, started, strict=True) if keep]
            out: Any = create_empty_array(space, len(kept))
            self._engine.step(concatenate(space, kept, out), envs[started])
        self._reset_envs(envs[~started])

    def _reset_envs(self, envs: np.ndarray) -> None:
        self._require_open("reset")
        unstarted, seeds = self._unstarted, None
        if unstarted:
            seeds = [unstarted.get(env) for env in range(len(self))]
        options = self._task.reset_options
        self._engine.reset(reset_arguments(seeds, options, len(self), envs.tolist()))
        for env in envs.tolist() if unstarted else ():
            unstarted.pop(env, None)
        self._next_step[envs] = 0

    def _receive(self, wanted: np.ndarray | None, timeout: float | None) -> Any:
        # Between two steps the caches are cold, and each kind of NumPy call takes microseconds. So
        # flags are searched as bytes, and what only an episode's end needs is left out without one.
        envs, results = self._engine.receive(timeout, wanted)
        observations, rewards, terminated, truncated, infos, _ = results
        task, everyone = self._task, envs is self._all
        elapsed = self._next_step.copy() if everyone else self._next_step[envs]
        first, following = np.logical_not(elapsed), elapsed + _ONE
        if 1 in truncated.tobytes():
            following[truncated] = terminated[truncated] = False
        if 1 in terminated.tobytes():
            following[terminated] = 0
        info = vector_info(results) if task.info_spec is None else bare_columns(infos)
        if "env_id" in info:
            del info["env_id"]
            info.pop("_env_id", None)
        if task.counts_steps and "elapsed_step" in info:
            np.copyto(elapsed, info["elapsed_step"], where=info.get("_elapsed_step", True))
        converted = task.infos(info, observations, rewards, first)
        if self._settings.may_restart:
            converted["restarted"] = info.get("restarted", np.zeros(len(envs), bool))
        observations, rewards = task.observations(observations), rewards.astype(_REWARD)
        fields = observations, rewards, terminated, truncated, converted, elapsed, first
        presented = self._present(tuple.__new__(Rows, (self._ids.give(envs), *fields)))
        self._engine.acknowledge(envs)
        if everyone:
            self._next_step = following
        else:
            self._next_step[envs] = following
        return presented
