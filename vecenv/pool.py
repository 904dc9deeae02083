"""First-ready stepping."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable
from time import monotonic
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from vecenv.engine.dispatcher import Dispatcher
from vecenv.engine.options import EngineKeywords, Options
from vecenv.engine.protocol import Engine
from vecenv.fronts.arguments import factories, reset_arguments
from vecenv.fronts.base import Front
from vecenv.fronts.infos import vector_info
from vecenv.shm.results import Results
from vecenv.shm.widths import ENV_ID, checked_ids
from vecenv.validation import whole_number
from vecenv.vector import StepResult

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Pool(Front):
    """Returns the first `batch_size` envs to finish, while the others go on.

    The caller owns an env from the `recv` that returns it until the `send` that takes it. Each
    env's own trajectory is that of a plain loop given the same actions. With `ordered=True`,
    batches come in the fixed rotation 0, 1, ..., num_envs - 1, 0, ..., so a run is reproducible.

    `observation_space` and `action_space` describe one batch.
    """

    _open_engine: Callable[..., Engine] = Dispatcher

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Env]],
        batch_size: int | None = None,
        *,
        ordered: bool = False,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        context: str | None = None,
        **engine_options: Unpack[EngineKeywords],
    ) -> None:
        listed = factories(env_fns)
        size = len(listed) if batch_size is None else whole_number("batch_size", batch_size, 1)
        if size > len(listed):
            raise ValueError(f"batch_size is {size}, but there are only {len(listed)} envs.")
        self.batch_size, self.ordered = size, ordered
        mode = AutoresetMode(autoreset_mode)
        options = Options.from_keywords(engine_options, context=context)
        self._adopt(self._open_engine(listed, options, mode, stream=True), len(listed), mode)
        self.observation_space = batch_space(self.single_observation_space, size)
        self.action_space = batch_space(self.single_action_space, size)
        self._rotation = np.arange(len(listed) + size) % len(listed)
        self._turn = 0
        self._given = (b"", np.empty(0, np.intp))

    def async_reset(
        self, seed: Any = None, options: dict[str, Any] | None = None, env_id: Any = None
    ) -> None:
        """Reset all envs, or those in `env_id`, and drop the results that they have in flight.

        Env i gets `seed + i`, or `seed[i]` from a list for all envs. `recv` returns the results.
        """
        self._require_open("async_reset")
        envs = None if env_id is None else self._chosen(env_id)
        arguments = reset_arguments(seed, options, self.num_envs, envs)
        self._engine.reset(arguments, stream=True)
        if len(arguments) == self.num_envs:
            self._turn = 0

    def send(self, actions: Any, env_id: Any) -> None:
        """Start a step of these envs, which the caller must own. If refused, none is stepped."""
        if self.closed:
            self._require_open("send")
        # Ids that come back just as recv() gave them need no second check.
        packed, envs = self._given
        unchanged = type(env_id) is np.ndarray and env_id.dtype == ENV_ID and env_id.ndim == 1
        if not (unchanged and env_id.tobytes() == packed):
            envs = checked_ids(env_id, self.num_envs)
        self._engine.step(actions, envs, len(envs) == self.num_envs == self.batch_size)

    def recv(self, timeout: float | None = None) -> StepResult:
        """The next batch, with its envs in `info["env_id"]`.

        Raises `multiprocessing.TimeoutError` after `timeout` seconds, and loses nothing. If an env
        raised, so does this: that env is then the caller's to reset, and the others stay queued.
        """
        turn = self._turn
        wanted = None
        if self.ordered:
            whole = self.batch_size == self.num_envs
            wanted = (
                self._engine.slots.everyone
                if whole
                else self._rotation[turn : turn + self.batch_size]
            )
        envs = self._await(wanted, timeout)
        results = self._engine.collect(envs)
        info = vector_info(results)
        info["env_id"] = ids = envs.astype(ENV_ID)
        info.pop("_env_id", None)
        self._given = ids.tobytes(), envs
        following = (turn + self.batch_size) % self.num_envs
        self._engine.slots.release(envs)
        self._turn = following
        return results.observations, results.rewards, results.terminated, results.truncated, info

    def step(self, actions: Any, env_id: Any) -> StepResult:
        """`send`, then `recv`."""
        self.send(actions, env_id)
        return self.recv()

    def _receive(
        self, envs: np.ndarray | None, timeout: float | None
    ) -> tuple[np.ndarray, Results]:
        """For other fronts: the ids and raw results of these envs, or of the first ready."""
        envs = self._await(envs, timeout)
        results = self._engine.collect(envs)
        self._engine.slots.release(envs)
        return envs, results

    def _await(self, wanted: np.ndarray | None, timeout: float | None) -> np.ndarray:
        if self.closed:
            self._require_open("recv")
        engine, slots = self._engine, self._engine.slots
        deadline = None if timeout is None else monotonic() + timeout
        engine.advance(0, 0)
        if wanted is None:
            slots.require_in_flight(self.batch_size)
        else:
            slots.require_these_in_flight(wanted)
        while True:
            envs = slots.first_ready(self.batch_size) if wanted is None else wanted
            missing = self.batch_size - len(envs) if wanted is None else slots.count_unready(envs)
            if not missing:
                return envs
            left = None if deadline is None else deadline - monotonic()
            if left is not None and left <= 0:
                raise multiprocessing.TimeoutError(
                    f"recv() timed out after {timeout} s, {missing} env(s) short of a batch. "
                    "Nothing was lost: call it again."
                )
            engine.advance(missing, left)

    def __repr__(self) -> str:
        return f"Pool(num_envs={self.num_envs}, batch_size={self.batch_size})"
