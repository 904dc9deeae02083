"""One way to reset and step every kind of vector env that can be evaluated, with its wrappers."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from vecenv.errors import VecEnvError
from vecenv.fronts.base import Front, GymnasiumFront
from vecenv.hosted import HostedVectorEnv
from vecenv.pool import Pool
from vecenv.shm.spaces import from_tensor
from vecenv.slices import normalizers, scoring
from vecenv.slices.foreign import info_row
from vecenv.slices.settings import AUTORESET_OPTIONS
from vecenv.vector import AsyncVectorEnv


class Step(NamedTuple):
    """The results of a step of all envs, in the order of their ids."""

    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    info_of: Callable[[int], dict[str, Any]]
    """An env's info of this step, and not of a same-step reset which followed."""


class Stack:
    """A Gymnasium vector env with its wrappers. Subclasses serve the other kinds of vector env.

    Args:
        layers: The vector env, and then its wrappers from the inside out.
    """

    def __init__(self, layers: list[Any]) -> None:
        self.base, self.wrappers, self.top = layers[0], layers[1:], layers[-1]
        self.num_envs: int = self.base.num_envs
        modes = [layer.autoreset_mode for layer in layers if hasattr(layer, "autoreset_mode")]
        self.mode: AutoresetMode = modes[-1] if modes else AutoresetMode.NEXT_STEP
        # Vector wrappers refuse a partial reset, or take it for a full one.
        self.resets_singly = type(self) is Stack and not self.wrappers
        """Whether `reset_some` may begin counted episodes while others go on."""
        self._key = scoring.record_key(self.wrappers) or "episode"
        self._options = {AUTORESET_OPTIONS: True} if isinstance(self.base, GymnasiumFront) else {}

    def reset(self, seed: int) -> Any:
        """Reset env i with `seed + i` and the options of its automatic resets."""
        return self.top.reset(seed=seed, options=dict(self._options) or None)[0]

    def reset_some(self, mask: np.ndarray, seeds: list[int] | None) -> Any:
        """Reset the envs in `mask`, and return the observations of all."""
        options = {**self._options, "reset_mask": mask.copy()}
        return self.top.reset(seed=seeds, options=options)[0]

    def reset_unneeded(self, mask: np.ndarray) -> None:
        """Reset envs whose results no longer count, unseen by the wrappers."""
        self.base.reset(options={"reset_mask": mask.copy()})

    def step(self, actions: Any) -> Step:
        """Step all envs, through the wrappers."""
        return self._read(*self.top.step(actions))

    def rules(self) -> list[scoring.Rule]:
        """For each env, how its episodes are counted."""
        return self.run(scoring.rule_of, range(self.num_envs), self._key)

    def run(self, function: Callable, envs: Sequence[int], *args: object) -> list[Any]:
        """`function(env, *args)` on these envs. Unlike `apply`, a restart does not repeat it."""
        if not isinstance(self.base, Front):
            return [function(self.base.envs[env], *args) for env in envs]
        return self.base._run("evaluate", dict.fromkeys(envs, (function, args))) if envs else []

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Freeze all normalisers inside the `with` block."""
        with contextlib.ExitStack() as undo:
            undo.callback(normalizers.thaw, self.wrappers)
            normalizers.freeze(self.wrappers)
            frozen = self.run(normalizers.freeze_env, range(self.num_envs))
            undo.callback(self._thaw_envs, np.flatnonzero(frozen).tolist())
            yield

    def _thaw_envs(self, envs: list[int]) -> None:
        with contextlib.suppress(VecEnvError):  # A worker died, and that error is on its way.
            if envs and isinstance(self.base, AsyncVectorEnv) and self.base._engine.pending:
                self.base.reset()  # Ctrl-C broke into a step, and no call can follow that.
            self.run(normalizers.thaw_env, envs)

    def _read(self, observations: Any, *others: Any, rows: Any = slice(None)) -> Step:
        """A `Step` from Gymnasium's five results. `rows` gives each env's row in them."""
        *columns, info = others
        order = np.arange(self.num_envs)[rows]

        def info_of(env: int) -> dict[str, Any]:
            own = info_row(info, order.item(env), self.num_envs)
            if own.get("final_info") is None:
                return own
            # A vector wrapper puts its record beside `final_info`.
            return ({self._key: own[self._key]} if self._key in own else {}) | own["final_info"]

        rewards, terminated, truncated = (np.asarray(from_tensor(each))[rows] for each in columns)
        return Step(observations, rewards, terminated, truncated, info_of)


class HostedStack(Stack):
    """A hosted `VectorEnv`, which has no single envs to inspect, and takes no reset options."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__(layers)
        self._options = {}
        if self.mode is AutoresetMode.DISABLED:
            raise ValueError("evaluate() needs a hosted VectorEnv to reset its envs by itself.")
        spec = self.base.spec
        is_ale = spec is not None and str(spec.vector_entry_point).startswith("ale_py.")
        hiding = {"reward_clipping": True, "episodic_life": False, "life_loss_info": False}
        for name, default in hiding.items() if is_ale else ():
            if spec.kwargs.get(name, default):
                raise ValueError(
                    f"ale-py's vector env does not report a game's score with {name}=True. Give "
                    f"evaluate() envs from make_vec(..., {name}=False)."
                )

    def rules(self) -> list[scoring.Rule]:
        return [scoring.Rule(self._key)] * self.num_envs

    def run(self, function: Callable, envs: Sequence[int], *args: object) -> list[Any]:
        return []


class PoolStack(Stack):
    """Steps a `Pool`'s envs all together, so that a row is one env's and timing changes nothing."""

    def reset(self, seed: int) -> Any:
        self.top.async_reset(seed, self._options)
        return self._drain()[0]

    def reset_some(self, mask: np.ndarray, seeds: list[int] | None) -> Any:
        self.top.async_reset(seeds, self._options, np.flatnonzero(mask))
        return self._drain()[0]

    def reset_unneeded(self, mask: np.ndarray) -> None:
        self.reset_some(mask, None)

    def step(self, actions: Any) -> Step:
        self.top.send(actions, np.arange(self.num_envs))
        results = self._drain()
        return self._read(*results, rows=np.argsort(results[-1]["env_id"]))

    def _drain(self) -> tuple[Any, ...]:
        """Drain the pool. The observations are every env's latest, in the order of their ids."""
        observations, *others = self.top.drain()
        if not np.array_equal(envs := others[-1]["env_id"], np.arange(self.num_envs)):
            space = self.top.single_observation_space
            rows = dict(enumerate(iterate(batch_space(space), self._latest)))
            rows.update(zip(envs.tolist(), iterate(batch_space(space), observations), strict=True))
            empty: Any = create_empty_array(space, self.num_envs)
            observations = concatenate(space, list(rows.values()), empty)
        self._latest: Any = observations
        return observations, *others


class SB3Stack(Stack):
    """A Stable-Baselines3 `VecEnv` with its wrappers."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__(layers)
        self.mode = AutoresetMode.SAME_STEP

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Freeze normalisers, and skip a `VecMonitor` that would hide the envs' own records."""
        recorded = all(rule.recorded for rule in self.rules())
        with contextlib.ExitStack() as undo:
            for wrapper in self.wrappers:
                if recorded and scoring.record_key([wrapper]):
                    wrapper.step_wait = wrapper.venv.step_wait
                    undo.callback(delattr, wrapper, "step_wait")
            undo.enter_context(super().evaluating())
            yield

    def reset(self, seed: int) -> Any:
        self.top.seed(seed)
        return self.top.reset()

    def step(self, actions: Any) -> Step:
        observations, rewards, dones, infos = self.top.step(actions)
        cut = dones & [bool(info.get("TimeLimit.truncated")) for info in infos]
        return self._read(observations, rewards, dones & ~cut, cut, infos)


def stack_of(envs: Any) -> Stack:
    """The `Stack` for a vector env or pool. Raises `TypeError` if it cannot be evaluated."""
    layers = [envs]
    while inner := {"env", "venv", "pool"} & getattr(layers[0], "__dict__", {}).keys():
        layers.insert(0, vars(layers[0])[min(inner)])
    base = layers[0]
    if any(hasattr(each, "possible_agents") for each in (base, getattr(base, "envs", None))):
        raise TypeError("evaluate() sums one reward per env, and these envs have several agents.")
    if hasattr(base, "_evaluation_stack"):
        return base._evaluation_stack(layers)
    if isinstance(base, HostedVectorEnv):
        return HostedStack(layers)
    if isinstance(base, AsyncVectorEnv | SyncVectorEnv):
        return Stack(layers)
    if isinstance(base, Pool):
        return PoolStack(layers)
    sb3 = sys.modules.get("stable_baselines3.common.vec_env")
    if sb3 and isinstance(base, sb3.VecEnv) and isinstance(base, Front | sb3.DummyVecEnv):
        return SB3Stack(layers)
    raise TypeError(
        "evaluate() needs one of vecenv's vector envs or pools, a SyncVectorEnv or a DummyVecEnv, "
        f"wrapped or not; found {envs!r}."
    )
