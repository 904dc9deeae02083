"""The drop-in replacement for `gymnasium.vector.AsyncVectorEnv`."""

from __future__ import annotations

import multiprocessing
import warnings
from collections.abc import Callable, Iterable
from copy import deepcopy
from multiprocessing.process import BaseProcess
from types import GenericAlias
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Env
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, async_vector_env
from gymnasium.vector.utils import batch_space, create_empty_array

from vecenv.engine.description import ObservationMode
from vecenv.engine.options import EngineKeywords, Options
from vecenv.engine.protocol import EngineConfig
from vecenv.fronts.arguments import Seeds, factories, reset_arguments
from vecenv.fronts.base import GymnasiumFront, StepResult
from vecenv.fronts.infos import vector_info
from vecenv.shm.results import Results
from vecenv.shm.spaces import SpaceTree
from vecenv.workers.calls import kind_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AsyncVectorEnv(GymnasiumFront, async_vector_env.AsyncVectorEnv):  # type: ignore[misc]
    """Steps envs in worker processes, with the results of Gymnasium's `SyncVectorEnv`.

    It is a subclass of Gymnasium's `AsyncVectorEnv`, since libraries test for that, but uses none
    of its workings. It takes the same arguments, and then the engine options of docs/api.md.

    - `copy=True`: nothing that was returned ever changes. With False, each reset and step writes
      over the same observation arrays; with `shared_memory=False` too, only during a wait.
    - `observation_mode`: "same" needs equal observation spaces, and "different" only equal shapes
      and dtypes. It may also be a tuple of the batched space and the single one.
    - `max_concurrency`: the most envs that may be inside `reset` or `step` at once.

    One `*_async` call may be pending at a time. After a wait has timed out or was interrupted, wait
    again or `reset()`; a new step is refused. After an env has raised, `reset()` it.
    """

    _hosted = False
    _saved_as = "AsyncVectorEnv"
    __class_getitem__: Any = classmethod(GenericAlias)

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Env]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        **engine_options: Unpack[EngineKeywords],
    ) -> None:
        if worker is not None:
            raise ValueError(
                "worker= is not supported: a custom worker speaks Gymnasium's private pipe "
                "protocol, which vecenv doesn't use. Move its logic into an env wrapper."
            )
        self.env_fns = factories(env_fns)
        self.shared_memory, self.copy, self.context = shared_memory, copy, context
        self.daemon, self.worker, self.max_concurrency = daemon, worker, max_concurrency
        self.observation_mode: Any = observation_mode
        mode = AutoresetMode(autoreset_mode)
        options = Options.from_keywords(
            engine_options, context=context, max_concurrency=max_concurrency
        )
        self._direct = shared_memory and not copy
        """Whether the caller gets the very arrays that workers write."""
        self._latest: Any = None
        """The observations of the latest batch."""
        self._live: Any = None
        """The arrays of `observations`, once anyone uses them. Each wait writes over them."""
        self._owes_wait = False
        """Whether the caller has made an `*_async` call, and not yet tried the matching wait. Only
        then is a reset refused, as it is in Gymnasium."""
        config = EngineConfig(
            options, mode, observation_mode, not self._direct, hosted=self._hosted
        )
        self._start(self.env_fns, config)
        try:
            self.observation_space = self._engine.description.batched_observation_space(
                observation_mode, self.num_envs
            )
            self.action_space = batch_space(self.single_action_space, self.num_envs)
        except BaseException:
            self.close()
            raise
        self._tree = SpaceTree(self.single_observation_space)

    @property
    def processes(self) -> list[BaseProcess]:  # type: ignore[override]
        """The process of each worker."""
        return self._engine.processes

    @property
    def observations(self) -> Any:
        """The latest observations, in arrays that each reset and step writes over."""
        if self._live is None:
            if self._latest is None:
                self._live = create_empty_array(self.single_observation_space, self.num_envs)
            else:
                self._live = self._latest if self._direct else deepcopy(self._latest)
        return self._live

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def reset(
        self, *, seed: Seeds = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all envs, or some, and wait for their first observations.

        Args:
            seed: Env i gets `seed + i`, or `seed[i]` from a list.
            options: Given to each env's `reset`. A boolean array under "reset_mask" chooses the
                envs, and the others repeat their last observation.

        Returns:
            The batch of observations, and the batched infos.
        """
        owed_wait = self._owes_wait
        try:
            self.reset_async(seed=seed, options=options)
            return self.reset_wait()
        except BaseException:
            self._owes_wait = owed_wait
            raise

    def reset_async(self, seed: Seeds = None, options: dict[str, Any] | None = None) -> None:
        """Start a `reset`, whose results `reset_wait` returns."""
        self._require_open("reset_async")
        arguments = reset_arguments(seed, options, self.num_envs)
        if self._owes_wait:
            self._make_way("reset_async")
        self._engine.reset(arguments)
        self._owes_wait = True

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """The results of `reset_async`. `timeout` is as in `step_wait`."""
        observations, _, _, _, info = self._collect("reset", timeout)
        return observations, info

    def step(self, actions: Any) -> StepResult:
        """Step every env, and wait for all the results.

        Args:
            actions: A batch, nested like `action_space`. Each env gets its action uncast.

        Returns:
            The batches of observations, rewards, terminations, truncations and infos.
        """
        owed_wait = self._owes_wait
        try:
            self.step_async(actions)
            return self.step_wait()
        except BaseException:
            self._owes_wait = owed_wait
            raise

    def step_async(self, actions: Any) -> None:
        """Start a `step`, whose results `step_wait` returns. If it is refused, no env steps."""
        if self.closed or self._engine.pending:
            self._make_way("step_async")
        self._engine.step(actions)
        self._owes_wait = True

    def step_wait(self, timeout: float | None = None) -> StepResult:
        """The results of `step_async`.

        Raises:
            multiprocessing.TimeoutError: After `timeout` seconds. The wait can be repeated.
        """
        return self._collect("step", timeout)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start a `call`, whose results `call_wait` returns."""
        self._make_way("call_async")
        calls = self._calls(None, name, args, kwargs)
        self._engine.call(calls, kind=kind_of(*calls[0]))
        self._owes_wait = True

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The results of `call_async`. `timeout` is as in `step_wait`."""
        self._wait("call", timeout)
        return tuple(self._engine.collect_call())

    def _make_way(self, method: str) -> None:
        self._require_open(method)
        if pending := self._engine.pending:
            other = "" if self._owes_wait else ", or reset() to abandon it"
            raise AlreadyPendingCallError(
                f"{method}() was called while a {pending} is pending. "
                f"Call {pending}_wait() first{other}.",
                pending,
            )

    def _wait(self, kind: str, timeout: float | None) -> None:
        if self.closed or self._engine.pending != kind:
            self._require_open(f"{kind}_wait")
            raise NoAsyncCallError(f"{kind}_wait() was called without {kind}_async().", kind)
        self._owes_wait = False
        if not self._engine.wait(timeout):
            raise multiprocessing.TimeoutError(
                f"{kind}_wait() timed out after {timeout} s. Wait again, or reset()."
            )

    def _collect(self, kind: str, timeout: float | None) -> StepResult:
        self._wait(kind, timeout)
        results = self._engine.collect()
        observations, rewards, terminated, truncated, infos, final = results
        info = vector_info(results) if infos.groups or infos.overflow or final else {}
        self._latest = observations
        if self._live is not None or not self.copy:
            observations = self._hand_over(observations)
        result = self._present((observations, rewards, terminated, truncated, info))
        self._engine.acknowledge()
        return result

    def _resume(self, own: dict[str, Any], observations: Any) -> Any:
        return self._hand_over(super()._resume(own, observations))

    def _branched(self, results: Results) -> Any:
        return self._present((self._hand_over(results.observations), *results[1:4], {}))[0]

    def _hand_over(self, observations: Any) -> Any:
        """Note the latest observations, and return them in the arrays that `copy` asks for."""
        self._latest = observations
        if self._live is not None or not (self.copy or self._direct):
            self._update_live(observations)
        return observations if self.copy or self._live is None else self._live

    def _update_live(self, observations: Any) -> None:
        tree, live = self._tree, self.observations
        arrays = [leaf.pick(live) for leaf in tree.arrays]
        for leaf, array in zip(tree.arrays, arrays, strict=True):
            if array is not (new := leaf.pick(observations)):
                array[...] = new
        if tree.opaque:
            self._live = tree.join(arrays, [leaf.pick(observations) for leaf in tree.opaque])

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        try:
            if self._owes_wait and (pending := self._engine.pending):
                warnings.warn(f"close() was called while a {pending} is pending.", stacklevel=3)
        finally:
            super().close_extras(timeout, terminate)
            self._latest, self._live = deepcopy((self._latest, self._live))  # Out of shared memory.

    def __del__(self) -> None:
        """The engine closes itself when it is dropped; Gymnasium 1.2's own attempt would warn."""
