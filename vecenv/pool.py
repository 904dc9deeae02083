"""A vector env that returns the first envs to finish, without waiting for the slowest."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, create_empty_array

from vecenv.engine.options import EngineKeywords, Options
from vecenv.engine.protocol import EngineConfig
from vecenv.fronts.arguments import EnvChoice, EnvIds, Seeds, factories, reset_arguments
from vecenv.fronts.base import GymnasiumFront, StepResult
from vecenv.fronts.infos import vector_info
from vecenv.shm.results import Results
from vecenv.validation import whole_number

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Pool(GymnasiumFront):
    """Returns the first `batch_size` envs to finish, while the others go on.

    Each env's own trajectory is that of a plain loop given the same actions. `observation_space`
    and `action_space` describe one batch. Resets have one reward of 0 per env until a first step
    has shown that rewards are vectors.

    The caller owns an env from the `recv` that returns it until the `send` or `async_reset` that
    takes it. A `send` to any other env, or a `recv` with too few in flight, raises
    `SlotOwnershipError` at once. A refused call changes nothing.

    With `ordered=True`, batches come in the fixed rotation 0, 1, ..., num_envs - 1, 0, ..., so a
    run is reproducible, and a slow env holds up its batch. A reset of all envs starts it again.

    A worker hands results over in groups, so an env that suddenly stalls holds back the rest of its
    group. A call such as `get_attr` waits for its worker's steps, whose results stay queued.
    """

    _saved_as = "Pool"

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
        self._start(listed, EngineConfig(options, mode, batch_size=size, ordered=ordered))
        self.observation_space = batch_space(self.single_observation_space, size)
        self.action_space = batch_space(self.single_action_space, size)
        self._ids = EnvIds(self._engine.everyone)

    def async_reset(
        self, seed: Seeds = None, options: dict[str, Any] | None = None, env_id: EnvChoice = None
    ) -> None:
        """Start resetting envs, and drop what they have in flight. `recv` returns the results.

        Args:
            seed: Env i gets `seed + i`, or `seed[i]` from a list for all envs.
            options: Given to each env's `reset`.
            env_id: The envs to reset. By default, all.
        """
        self._require_open("async_reset")
        envs = None if env_id is None else self._chosen(env_id)
        self._engine.reset(reset_arguments(seed, options, self.num_envs, envs))

    def send(self, actions: Any, env_id: EnvChoice) -> None:
        """Start a step of some envs. If the call is refused, none is stepped.

        Args:
            actions: A batch with one action for each id, nested like `action_space`.
            env_id: The envs, which the caller must own: usually the last `info["env_id"]`.
        """
        if self.closed:
            self._require_open("send")
        self._engine.step(actions, self._ids.check(env_id))

    def recv(self, timeout: float | None = None) -> StepResult:
        """Wait for the next `batch_size` envs to finish.

        An env's exception is raised here. That env is then the caller's to reset, and the others
        stay queued.

        Returns:
            Observations, rewards, terminations, truncations and infos. `info["env_id"]` says which
            env each row is from.

        Raises:
            multiprocessing.TimeoutError: After `timeout` seconds. Nothing is lost.
        """
        if self.closed:
            self._require_open("recv")
        return self._deliver(*self._engine.receive(timeout))

    def drain(self) -> StepResult:
        """Wait for all that is in flight or ready, and return it as one batch, which may be empty.

        The caller then owns every env. An env's exception is raised, as in `recv`.
        """
        self._require_open("drain")
        engine = self._engine
        if len(envs := engine.those_in_flight(engine.in_turn())):
            return self._deliver(*engine.receive(None, envs))
        observations = create_empty_array(self.single_observation_space, 0)
        info = {"env_id": self._ids.give(envs)}
        return observations, np.zeros(0), np.zeros(0, bool), np.zeros(0, bool), info

    def _deliver(self, envs: np.ndarray, results: Results) -> StepResult:
        result = self._present((*results[:4], vector_info(results)))
        result[4]["env_id"] = self._ids.give(envs)
        result[4].pop("_env_id", None)
        self._engine.acknowledge(envs)
        return result

    def step(self, actions: Any, env_id: EnvChoice) -> StepResult:
        """`send`, then `recv`."""
        self.send(actions, env_id)
        return self.recv()

    def __repr__(self) -> str:
        return f"Pool(num_envs={self.num_envs}, batch_size={self.batch_size})"
