"""Vector envs from registered ids."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, VectorizeMode, _find_spec, load_env_creator

from vecenv.engine.options import ENGINE_KEYWORDS
from vecenv.hosted import HostedVectorEnv
from vecenv.validation import env_count
from vecenv.vector import AsyncVectorEnv

EntryPoint = str | Callable[..., Any]
_HOSTED = VectorizeMode.VECTOR_ENTRY_POINT


@dataclasses.dataclass
class SpecFactory:
    """Builds an env from a spec that the parent resolved."""

    spec: EnvSpec
    kwargs: dict[str, Any]
    wrappers: Sequence[Callable[[gymnasium.Env], gymnasium.Env]] = ()

    def __call__(self) -> gymnasium.Env:
        env = gymnasium.make(self.spec, **self.kwargs)
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env


def find_spec(env_id: str | EnvSpec) -> EnvSpec:
    """A copy of the spec, found as `gymnasium.make` finds it: `module:Id` and no version work."""
    if not isinstance(env_id, str | EnvSpec):
        raise gymnasium.error.Error(f"id must be a string or an EnvSpec; found {env_id!r}.")
    return copy.deepcopy(_find_spec(env_id) if isinstance(env_id, str) else env_id)


def make_vec(
    id: str | EnvSpec | Callable[..., gymnasium.vector.VectorEnv],
    num_envs: int = 1,
    vectorization_mode: VectorizeMode | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Callable[[gymnasium.Env], gymnasium.Env]] | None = None,
    **kwargs: Any,
) -> AsyncVectorEnv:
    """Build a vector env from a registered id, as `gymnasium.make_vec` does.

    `make_vec(envs.spec)` builds the same again. As in Gymnasium, the `num_envs`, mode,
    `vector_kwargs` and `wrappers` that a spec has stored outrank the arguments.

    Args:
        id: A registered id, "module:Id" to import the module first, or an `EnvSpec`. With the mode
            "vector_entry_point", also a function that takes `num_envs=` and returns a `VectorEnv`.
        num_envs: The number of envs.
        vectorization_mode: With "async", workers step single envs, and "sync" means no workers.
            With "vector_entry_point", each worker hosts the env's own batched class; see
            `vecenv.hosted.HostedVectorEnv`. As in Gymnasium, None chooses the vector entry point if
            there is one. But it chooses "async" if there are `wrappers`, and for classic control,
            whose single envs are the same task.
        vector_kwargs: Keywords for `AsyncVectorEnv`, such as `autoreset_mode` or engine options.
        wrappers: Functions that are applied to each env, innermost first.
        **kwargs: Arguments for the env. An engine option goes to the engine instead, unless the
            env's constructor or spec names it.

    Returns:
        The envs, built and not yet reset.

    Raises:
        gymnasium.error.Error: The id is unknown, or has no entry point for the mode.
    """
    if callable(id) and vectorization_mode in (_HOSTED, _HOSTED.value):
        spec = EnvSpec("Hosted-v0", vector_entry_point=id)
    else:
        spec = find_spec(id)  # type: ignore[arg-type]
    stored, spec.kwargs = spec.kwargs, {}
    num_envs = env_count("num_envs", stored.pop("num_envs", num_envs))
    vector_kwargs = dict(stored.pop("vector_kwargs", vector_kwargs) or {})
    wrappers = stored.pop("wrappers", wrappers) or []
    if not isinstance(wrappers, Sequence) or not all(map(callable, wrappers)):
        raise TypeError(f"wrappers must be a list of functions of an env; found {wrappers!r}.")
    mode = _mode(stored.pop("vectorization_mode", vectorization_mode), spec, bool(wrappers))
    hosted = mode is _HOSTED
    entry_point = spec.vector_entry_point if hosted else spec.entry_point
    if entry_point is None:
        lacking, other = ("vector", "async") if hosted else ("single-env", "vector_entry_point")
        raise gymnasium.error.Error(
            f'{spec.id} has no {lacking} entry point; use the mode "{other}".'
        )
    for_engine = ENGINE_KEYWORDS & (kwargs.keys() - stored.keys())
    # Gymnasium's own envs have no such argument, so the caller is spared their simulators' import.
    if for_engine and not str(entry_point).startswith("gymnasium.envs."):
        for_engine -= _parameters(entry_point)
    for name in for_engine:
        if name in vector_kwargs and not isinstance(id, EnvSpec):
            raise TypeError(f"{name} was given twice, as a keyword and in vector_kwargs.")
        vector_kwargs[name] = kwargs.pop(name)
    env_kwargs = {**stored, **kwargs}

    arguments = dict(vector_kwargs)
    if mode is VectorizeMode.SYNC and arguments.setdefault("num_workers", 0) != 0:
        raise ValueError('vectorization_mode="sync" means no workers, so num_workers must be 0.')
    envs: AsyncVectorEnv
    if hosted:
        if wrappers or spec.additional_wrappers:
            raise gymnasium.error.Error(
                'vectorization_mode="vector_entry_point" has no single envs to put wrappers on. '
                "Wrap the result in gymnasium.wrappers.vector instead."
            )
        limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
        share = functools.partial(_make_share, entry_point, limit | env_kwargs, num_envs)
        envs = HostedVectorEnv(share, num_envs, **arguments)
    else:
        envs = AsyncVectorEnv([SpecFactory(spec, env_kwargs, wrappers)] * num_envs, **arguments)

    recorded: dict[str, Any] = {
        "num_envs": None if num_envs == 1 else num_envs,
        "vectorization_mode": mode.value,
    }
    recorded |= {"vector_kwargs": vector_kwargs, "wrappers": wrappers}
    envs.spec = copy.deepcopy(spec)
    envs.spec.kwargs = env_kwargs | {name: value for name, value in recorded.items() if value}
    return envs


def has_classic_vector_env(spec: EnvSpec) -> bool:
    """Whether the spec's vector entry point is known to be the same task as its single env.

    In general it need not be: ale-py's preprocesses the frames, and its single env does not.
    """
    return str(spec.vector_entry_point).startswith("gymnasium.envs.classic_control.")


def _mode(mode: VectorizeMode | str | None, spec: EnvSpec, wrapped: bool) -> VectorizeMode:
    if mode is None:
        single = wrapped or spec.additional_wrappers or has_classic_vector_env(spec)
        if spec.vector_entry_point is None or (single and spec.entry_point is not None):
            return VectorizeMode.ASYNC
        return _HOSTED
    try:
        return VectorizeMode(mode)
    except ValueError:
        modes = [member.value for member in VectorizeMode]
        raise ValueError(f"vectorization_mode must be one of {modes}; found {mode!r}.") from None


def _creator(entry_point: EntryPoint) -> Callable[..., Any]:
    return entry_point if callable(entry_point) else load_env_creator(entry_point)


def _parameters(entry_point: EntryPoint) -> set[str]:
    """The arguments that an env's constructor names, or passes to a base class in `**kwargs`."""
    creator, names = _creator(entry_point), set[str]()
    for function in creator.__mro__ if isinstance(creator, type) else [creator]:
        try:
            parameters = inspect.signature(function).parameters
        except ValueError:  # Compiled code may have no signature.
            break
        names.update(parameters)
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            break
    return names


def _make_share(
    entry_point: EntryPoint, env_kwargs: dict[str, Any], total: int, num_envs: int
) -> Any:
    """Build one worker's `VectorEnv`, which has `num_envs` of the `total` envs."""
    create = _creator(entry_point)
    # A simulator with `recv`, such as ale-py's, returns the first `batch_size` envs to finish.
    if hasattr(create, "recv") and (batch_size := env_kwargs.get("batch_size")):
        if batch_size != total:
            raise ValueError(
                f"A hosted VectorEnv returns all its {total} envs in each step, so it cannot have "
                f"batch_size={batch_size!r}. For the first to finish, use vecenv.Pool or "
                "vecenv.envpool."
            )
        env_kwargs = {**env_kwargs, "batch_size": num_envs}
    return create(num_envs=num_envs, **env_kwargs)
