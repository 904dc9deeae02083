"""The drop-in replacement for Stable-Baselines3's `SubprocVecEnv`."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from gymnasium import Env, Wrapper
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode

from vecenv.engine.options import EngineKeywords, Options
from vecenv.engine.protocol import EngineConfig
from vecenv.fronts.arguments import factories, reset_arguments
from vecenv.fronts.base import BranchingFront
from vecenv.fronts.infos import per_env
from vecenv.shm.results import Final, Results
from vecenv.shm.spaces import SpaceTree
from vecenv.validation import require
from vecenv.workers import calls

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv
    from typing_extensions import Unpack
else:
    VecEnv = require("stable_baselines3.common.vec_env", "sb3").VecEnv

__all__ = ["SubprocVecEnv"]

Indices = int | Iterable[int] | None


class SubprocVecEnv(BranchingFront, VecEnv):
    """An SB3 `VecEnv` that steps envs in worker processes, with the results of `DummyVecEnv`.

    `start_method` is SB3's name for the engine option `context`. The other engine options are those
    of `vecenv.AsyncVectorEnv`. It differs from SB3's `SubprocVecEnv` in these details:

    - Rewards are float32 and infos are a list, as in `DummyVecEnv`.
    - Observations have the space's dtype, and a wrong shape is an error. The envs' spaces may
      differ in their bounds, but not in shape or dtype.
    - `terminal_observation` is copied before the reset, in case the env reuses its arrays.
    - After Ctrl-C or an env's exception, `reset()` makes the object usable again.
    - `reset()` drops a pending step. A call waits for it, and `step_wait()` still returns it.
    - `metadata` also has the env's own entries, such as `render_fps`.
    - `env_is_wrapped` compares module and class names, so that workers need not import the class.
    - Envs of the `gym` package are converted without Shimmy.
    """

    _saved_as = "SubprocVecEnv"

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Env]],
        start_method: str | None = None,
        *,
        context: str | None = None,
        **engine_options: Unpack[EngineKeywords],
    ) -> None:
        if start_method is not None and context is not None:
            raise TypeError("start_method and context are two names for one option; give one.")
        listed = factories(env_fns)
        options = Options.from_keywords(
            engine_options, context=context if start_method is None else start_method
        )
        self._early: Results | None = None
        """A step that was collected to make way for a call, until `step_wait` takes it."""
        # SB3 takes the spaces of env 0, and lets the bounds of the others differ.
        config = EngineConfig(options, AutoresetMode.SAME_STEP, "different", same_actions=False)
        self._start(listed, config)
        try:
            described = self._engine.description
            self._actions = SpaceTree(described.single_action_space)
            super().__init__(
                len(listed), described.single_observation_space, described.single_action_space
            )
        except BaseException:
            self.close()
            raise
        self.metadata = {**described.metadata, **self.metadata}  # Videos need `render_fps`.

    @property
    def waiting(self) -> bool:
        """Whether a step has been started, and its results not yet taken."""
        return self._engine.pending == "step" or self._early is not None

    @property
    def processes(self) -> list[BaseProcess]:
        """The process of each worker."""
        return self._engine.processes

    @property
    def remotes(self) -> NoReturn:
        raise AttributeError(
            "vecenv has no pipe to each env, and so no `remotes`. Use env_method(), get_attr() "
            "and set_attr(), with indices=."
        )

    def reset(self) -> Any:
        """Reset all envs, with what `seed` and `set_options` stored. A pending step is dropped."""
        self._require_open("reset")
        if len(self._options) != self.num_envs:
            raise ValueError(
                f"A list for set_options() needs one dict for each of {self.num_envs} envs; found "
                f"{len(self._options)}."
            )
        seeds = reset_arguments(self._seeds, None, self.num_envs)
        self._early = None
        self._engine.reset(
            {env: (seed, self._options[env] or None) for env, (seed, _) in seeds.items()}
        )
        results = self._collect()
        self.reset_infos = per_env(results.infos)
        self._reset_seeds()
        self._reset_options()
        self._engine.acknowledge()
        return results.observations

    def step_async(self, actions: Any) -> None:
        """Start a step in which env i gets `actions[i]`."""
        if self.closed or self._engine.pending or self._early:
            self._make_way("step_async")
            if self.waiting:
                raise AlreadyPendingCallError(
                    "step_async() was called while a step is pending. Call step_wait() first, or "
                    "reset() to abandon it.",
                    "step",
                )
        tree = self._actions
        if not tree.is_leaf:  # SB3 gives one dict or tuple per env; the engine takes columns.
            actions = tree.build([leaf.pick(each) for each in actions] for leaf in tree.leaves)
        self._engine.step(actions)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict]]:
        """Wait for the step, and return its observations, rewards, dones and infos."""
        if self.closed or not self.waiting:
            self._require_open("step_wait")
            raise NoAsyncCallError("step_wait() was called without step_async().", "step")
        observations, rewards, terminated, truncated, raw, final = self._early or self._collect()
        infos = per_env(raw)
        if final is None:
            for info in infos:
                info["TimeLimit.truncated"] = False
        else:
            self._end_episodes(infos, final, truncated & ~terminated)
        result = observations, rewards.astype(np.float32), terminated | truncated, infos
        self._early = None
        self._engine.acknowledge()
        return result

    def _end_episodes(self, infos: list[dict], final: Final, cut_short: np.ndarray) -> None:
        """Put each ending step's info in place of its reset's, which goes to `reset_infos`."""
        rows = final.rows.tolist()
        for env, info in zip(rows, per_env(final.infos), strict=True):
            self.reset_infos[env], infos[env] = infos[env], info
        for info, flag in zip(infos, cut_short.tolist(), strict=True):
            info["TimeLimit.truncated"] = flag
        for env, observation in zip(rows, final.observations, strict=True):
            infos[env]["terminal_observation"] = observation

    def _collect(self) -> Results:
        self._engine.wait()
        return self._engine.collect()

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """Read an attribute of each env, through its wrappers. A method is not called."""
        return self._ask("get_attr", indices, calls.get_attr, attr_name)

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env has this attribute. Its value need not be picklable."""
        return all(self._ask("has_attr", None, calls.has_attr, attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """Give the outermost wrapper of each env this one value, even if it is a list."""
        self._ask("set_attr", indices, setattr, attr_name, value, setting=attr_name)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of each env, through its wrappers."""
        arguments = method_name, method_args, method_kwargs
        return self._ask("env_method", indices, calls.call_method, *arguments)

    def env_is_wrapped(self, wrapper_class: type[Wrapper], indices: Indices = None) -> list[bool]:
        """Whether each env has a wrapper of this class, or of a subclass."""
        if not isinstance(wrapper_class, type):
            raise TypeError(f"wrapper_class must be a class; found {wrapper_class!r}.")
        name = calls.class_name(wrapper_class)
        return self._ask("env_is_wrapped", indices, calls.is_wrapped, name)

    def get_images(self) -> list[np.ndarray | None]:
        """Each env's frame."""
        if self.render_mode != "rgb_array":
            warnings.warn(
                f'get_images() needs render_mode="rgb_array"; found {self.render_mode!r}.',
                stacklevel=2,
            )
            return [None] * self.num_envs
        return self.env_method("render")

    def _own_state(self) -> dict[str, Any]:
        self._require_no_step("state_dict")
        return {**super()._own_state(), "resets": (self.reset_infos, self._seeds, self._options)}

    def _require_no_step(self, method: str) -> None:
        self._make_way(method)
        if self.waiting:
            raise AlreadyPendingCallError(
                f"{method}() was called while a step is pending. Call step_wait() first.", "step"
            )

    def _resume(self, own: dict[str, Any], observations: Any) -> Any:
        self._early = None
        self.reset_infos, self._seeds, self._options = own["resets"]
        return super()._resume(own, observations)

    def _ask(
        self,
        method: str,
        indices: Indices,
        function: Callable,
        *arguments: Any,
        setting: str | None = None,
    ) -> list[Any]:
        envs, values = self._chosen(indices), []
        # One call reaches an env once, and SB3 lets an index repeat.
        for group in [envs] if len(set(envs)) == len(envs) else [[env] for env in envs]:
            values += self._run(method, dict.fromkeys(group, (function, arguments)), setting)
        return values

    def _chosen(self, indices: Indices) -> list[int]:
        count = self.num_envs
        if indices is None:
            return list(range(count))
        listed = list(indices) if isinstance(indices, Iterable) else [indices]
        for index in listed:
            if isinstance(index, bool) or not isinstance(index, numbers.Integral):
                raise TypeError(f"indices must be None, an integer or integers; found {indices!r}.")
            if not -count <= int(index) < count:
                raise IndexError(f"There is no env {index}: there are {count}.")
        return [int(index) % count for index in listed]

    def _make_way(self, method: str) -> None:
        """Let what is in flight finish. After Ctrl-C in `learn`, SB3 calls before it resets."""
        self._require_open(method)
        pending = self._engine.pending
        if pending == "reset":
            raise AlreadyPendingCallError(
                f"{method}() was called after an interrupted reset. Call reset() again.", pending
            )
        if pending == "step":
            self._early = self._collect()
            self._engine.acknowledge()
