"""The public class: it starts each rollout, and keeps what goes from one to the next."""

from __future__ import annotations

import copy
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode

from vecenv.collector.actor import Actor, Structure, require_structure, structure_of
from vecenv.collector.batch import Batch, make_batch
from vecenv.collector.in_caller import InCaller, receive
from vecenv.collector.in_workers import InWorkers
from vecenv.collector.nests import filled, name_of
from vecenv.collector.rollout import Ends, Task, initial_arrays, known_forms, require_room
from vecenv.engine.description import own_mode
from vecenv.engine.options import EngineKeywords, Options
from vecenv.engine.protocol import EngineConfig
from vecenv.fronts.arguments import EnvChoice, factories, reset_arguments
from vecenv.fronts.base import GymnasiumFront
from vecenv.shm.rollouts import Arrays
from vecenv.shm.spaces import SpaceTree
from vecenv.slices.scoring import Rule, Tally, rule_of
from vecenv.system.signals import deferred_interrupts
from vecenv.validation import MOST_REPEATS, env_count, whole_number

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FAILED = "was in a rollout or a reset that failed, and reset() has not been called since"


class Collector(GymnasiumFront):
    """Runs a policy on envs for a number of steps at a time, and returns those as one batch.

    The batches equal those of a loop over `SyncVectorEnv` with same-step autoreset. Calls such as
    `set_attr`, `apply` and `state_dict` first wait for any rollout in flight, and keep its batch.

    Args:
        env_fns: A function that builds each env. With `num_envs`, one function instead, which
            builds a worker's batched simulator: `env_fns(num_envs=n)`.
        policy: `policy(params, obs)` returns `actions, extras`, with a row for each env in `obs`.
            With `initial_state`, `policy(params, obs, state)` returns `actions, extras, state`.
        steps: How many steps of each env make a batch.
        seed: Env i is reset with `seed + i`, and the policy's generators are seeded apart.
        lag: With 1, `collect` starts the next rollout before it returns.
        policy_in: "workers" gives each worker a copy of the policy and `params` for each rollout.
            "caller" runs the policy in this process, on two halves of the envs in turn.
        initial_state: One env's recurrent state at an episode's start: nested arrays or tensors.
        num_envs: How many envs the batched simulators have in all.
        context: As for `AsyncVectorEnv`.
        **engine_options: Those of docs/api.md.
    """

    _saved_as = "Collector"

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Env]] | Callable[..., Any],
        policy: Callable[..., Any],
        steps: int = 128,
        *,
        seed: int | None = 0,
        lag: int = 0,
        policy_in: Literal["workers", "caller"] = "workers",
        initial_state: Any = None,
        num_envs: int | None = None,
        context: str | None = None,
        **engine_options: Unpack[EngineKeywords],
    ) -> None:
        if not callable(policy):
            raise TypeError(f"policy must be a function of params and obs; found {policy!r}.")
        if not isinstance(policy_in, str) or policy_in not in ("workers", "caller"):
            raise ValueError(f'policy_in must be "workers" or "caller"; found {policy_in!r}.')
        self.policy, self.policy_in = policy, policy_in
        self.steps = whole_number("steps", steps, 1, MOST_REPEATS)
        self.lag = whole_number("lag", lag, 0, 1)
        self._entropy = secrets.randbits(64) if seed is None else whole_number("seed", seed, 0), 0
        """The seed of the policy's generators, and how many rollouts have started since."""
        self._initial_arrays = initial_arrays(initial_state)
        self._initial_state = copy.deepcopy(initial_state) if self._initial_arrays else None
        if initial_state is not None and not self._initial_arrays:
            raise ValueError(f"initial_state holds no array; found {initial_state!r}.")
        self._structure: Structure | None = None
        self._version = 0
        self._state: Arrays = {}
        """The recurrent state that the next rollout starts with."""
        self._running: tuple[InWorkers | InCaller, int] | None = None
        """The rollout in flight, and its version."""
        self._finished: list[Batch] = []
        """The batches that `collect` has yet to return."""

        options = Options.from_keywords(engine_options, context=context)
        hosted = num_envs is not None
        listed = _listed(env_fns, num_envs, options)
        self._in_workers = policy_in == "workers" and options.num_workers != 0
        self._in_halves = (
            policy_in == "caller" and options.num_workers != 0 and len(listed) > 1 and not hosted
        )
        config = EngineConfig(
            options,
            AutoresetMode.SAME_STEP,
            copy=False,
            batch_size=len(listed) // 2 if self._in_halves else None,
            hosted=hosted,
            rollouts=self._in_workers,
        )
        self._start(listed, config)
        try:
            self._examine_envs(hosted)
            self.reset(seed)
        except BaseException:
            self.close()
            raise

    def _examine_envs(self, hosted: bool) -> None:
        """Refuse envs whose steps fit no batch, and find out how their episodes are counted."""
        self._trees = SpaceTree(self.single_observation_space), SpaceTree(self.single_action_space)
        for name, tree in zip(("observation", "action"), self._trees, strict=True):
            for leaf in tree.opaque:
                raise ValueError(
                    f"A Collector keeps its steps in arrays, and {leaf.name(f'the {name} space')} "
                    f"is {leaf.space}, which has no fixed size. Use AsyncVectorEnv."
                )
        mode = own_mode(self._engine.description.metadata)
        if hosted and mode is not AutoresetMode.SAME_STEP:
            raise ValueError(
                f"A Collector needs same-step autoreset; the simulator's mode is {mode.value!r}."
            )
        forms = known_forms(self._trees[0], self.steps, 1, reads_scores=False)
        require_room(forms, self.steps, self.num_envs, copies=2 if self._in_workers else 1)
        self._is_hosted, self._rules = hosted, [Rule()] * self.num_envs
        if not hosted:
            self._rules = self._run("get_attr", dict.fromkeys(range(self.num_envs), (rule_of, ())))

    def collect(self, params: Any = None) -> Batch:
        """Return the next batch.

        After Ctrl-C, call it again: the rollout that had started goes on, with the `params` that it
        started with. After an exception of an env or of the policy, call `reset`.

        Args:
            params: The policy's first argument: a torch module, or arrays, tensors and plain values
                in any nest. They are copied at once, and must keep their structure between calls.
        """
        self._require_open("collect")
        structure = structure_of(params)
        require_structure(self._structure or structure, structure)
        actor = Actor(self.policy, params, self._initial_state)
        given = actor.packed() if self.policy_in == "workers" else actor
        self._structure = structure
        while len(self._finished) + bool(self._running) <= self.lag:
            self._finish_rollout()
            self._start_rollout(given)
        if not (self._finished and self._in_workers):  # Only workers go on while the caller learns.
            self._finish_rollout()
        batch = self._finished[0]
        del self._finished[0]  # No call from here on, so no Ctrl-C can lose the batch.
        self._version += 1
        return batch

    def _start_rollout(self, actor: Actor | bytes) -> None:
        engine, (seed, number) = self._engine, self._entropy
        engine.refuse_broken()
        reads_scores = bool(self._tally.scores_in_info.any())
        task = Task(
            self.steps, self.num_envs, self._entropy, self._state, reads_scores, self._in_workers
        )
        with deferred_interrupts():
            rollout: InWorkers | InCaller
            if self._in_workers and isinstance(actor, bytes):
                rollout = InWorkers(engine, task, actor)
            else:
                rollout = InCaller(engine, task, actor, self._observations, self._in_halves)
            self._running, self._entropy = (rollout, self._version), (seed, number + 1)

    def _finish_rollout(self) -> None:
        """Wait for the rollout in flight, if there is one, and keep its batch."""
        if self._running is None:
            return
        rollout, version = self._running
        try:
            rollout.wait()
            with deferred_interrupts():
                self._finished.append(self._batch_of(*rollout.take(), version))
                self._running = None
        finally:
            if self._running and not rollout.can_go_on:
                self._running = None
                self._engine.require_reset(_FAILED)

    def _batch_of(self, arrays: Arrays, ends: Ends, version: int) -> Batch:
        """Make a rollout's batch, and keep from it what the next rollout starts with."""
        state = filled(self._initial_state, ("state",), self._state) if self._state else None
        batch = make_batch(arrays, ends, self._trees, self._tally, state, version)
        self._state = {path: arrays[path][self.steps % 2].copy() for path in self._state}
        if not self._in_workers:
            tree = self._trees[0]
            self._observations = tree.join([k.pick(batch.obs)[-1].copy() for k in tree.leaves], ())
        return batch

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        """Start new episodes in all envs, and drop any rollout that `collect` has not returned.

        Args:
            seed: As for the constructor. With None, the envs' and the policy's generators go on.
            options: Given to each env's `reset`.
        """
        self._require_open("reset")
        seed = None if seed is None else whole_number("seed", seed, 0)
        engine, arguments = self._engine, reset_arguments(seed, options, self.num_envs)
        if len(arguments) < self.num_envs:
            raise ValueError('A Collector resets all its envs, so options has no "reset_mask".')
        try:
            self._running, self._finished, self._tally = None, [], Tally(self._rules)
            self._state = {
                path: np.stack([value] * self.num_envs)
                for path, value in self._initial_arrays.items()
            }
            engine.reset(arguments)
            self._await_reset()
            if seed is not None:
                self._entropy = seed, 0
        except BaseException:
            engine.require_reset(_FAILED)
            raise

    def _await_reset(self) -> None:
        engine = self._engine
        if self._in_workers and not self._version:
            # Until a result is read, the engine may yet start other workers, as a policy may need.
            engine.wait()
            if not engine.broken:
                return
        results = receive(engine, engine.everyone if self._in_halves else None)
        self._observations = copy.deepcopy(results.observations)

    def set_state(self, state: Mapping[str, Any], env_id: EnvChoice = None) -> Any:
        """As for `AsyncVectorEnv`. Those envs' returns and recurrent states start afresh."""
        observations = super().set_state(state, env_id)
        for env in self._chosen(env_id):
            self._tally.end(env, {})
            for path, value in self._initial_arrays.items():
                self._state[path][env] = value
        return observations

    def _make_way(self, method: str) -> None:
        self._require_open(method)
        if self._is_hosted:
            raise ValueError(f"A batched simulator runs only as a whole, so it has no {method}().")
        self._finish_rollout()

    def _identity(self) -> dict[str, Any]:
        forms = {name_of(path): f"{a.dtype}{a.shape}" for path, a in self._initial_arrays.items()}
        return {**super()._identity(), "steps": self.steps, "lag": self.lag, "initial_state": forms}

    def _own_state(self) -> dict[str, Any]:
        own = self._version, self._entropy, self._state, self._tally, self._finished
        return {**super()._own_state(), "collector": own}

    def _resume(self, own: dict[str, Any], observations: Any) -> Any:
        self._version, self._entropy, self._state, self._tally, self._finished = own["collector"]
        self._observations = copy.deepcopy(observations)
        return super()._resume(own, copy.deepcopy(observations))

    def __repr__(self) -> str:
        return f"Collector(num_envs={self.num_envs}, steps={self.steps}, lag={self.lag})"


def _listed(env_fns: Any, num_envs: int | None, options: Options) -> list[Callable]:
    """A factory for each env. Those of a batched simulator are all the same."""
    if num_envs is None:
        return factories(env_fns)
    if not callable(env_fns):
        raise TypeError(
            "With num_envs, env_fns must be one function that builds a batched simulator; found "
            f"{env_fns!r:.80}. For a list of functions, leave num_envs out."
        )
    if options.record_dir is not None or options.checkpoints:
        raise ValueError(
            "A batched simulator runs only as a whole: drop record_dir and checkpoints."
        )
    return [env_fns] * env_count("num_envs", num_envs)
