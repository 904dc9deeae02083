"""Vector envs from registered ids."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, VectorizeMode, _find_spec, load_env_creator

from vecenv.engine.options import ENGINE_KEYWORDS
from vecenv.hosted import HostedVectorEnv
from vecenv.validation import MOST_ENVS, whole_number
from vecenv.vector import AsyncVectorEnv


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
    """`gymnasium.make_vec`, on vecenv's engine.

    `id` is a registered id, "module:Id" to import the module first, or an `EnvSpec`. `wrappers` are
    applied to each env, innermost first.

    The mode None means "async", and "sync" means no workers. With "vector_entry_point", each worker
    hosts the env's own batched class, or what a function given as `id` returns for `num_envs=`; see
    `vecenv.hosted.HostedVectorEnv`.

    Engine options may be keywords or in `vector_kwargs`. Other keywords go to the env. If the env
    has an argument with the name of an engine option, give that one in the `kwargs` of a spec.

    `make_vec(envs.spec)` builds the same again. As in Gymnasium, the `num_envs`, mode,
    `vector_kwargs` and `wrappers` that a spec has stored outrank the arguments.
    """
    if callable(id) and _mode(vectorization_mode) is VectorizeMode.VECTOR_ENTRY_POINT:
        spec = EnvSpec("Hosted-v0", vector_entry_point=id)
    else:
        spec = find_spec(id)  # type: ignore[arg-type]
    stored, spec.kwargs = spec.kwargs, {}
    num_envs = whole_number("num_envs", stored.pop("num_envs", num_envs), 1, MOST_ENVS)
    mode = _mode(stored.pop("vectorization_mode", vectorization_mode))
    vector_kwargs = dict(stored.pop("vector_kwargs", vector_kwargs) or {})
    wrappers = stored.pop("wrappers", wrappers) or []
    if not isinstance(wrappers, Sequence) or not all(map(callable, wrappers)):
        raise TypeError(f"wrappers must be a list of functions of an env; found {wrappers!r}.")
    for name in ENGINE_KEYWORDS & kwargs.keys():
        if name in vector_kwargs and not isinstance(id, EnvSpec):
            raise TypeError(f"{name} was given twice, as a keyword and in vector_kwargs.")
        vector_kwargs[name] = kwargs.pop(name)
    env_kwargs = {**stored, **kwargs}

    arguments = dict(vector_kwargs)
    if mode is VectorizeMode.SYNC and arguments.setdefault("num_workers", 0) != 0:
        raise ValueError('vectorization_mode="sync" means no workers, so num_workers must be 0.')
    envs: AsyncVectorEnv
    if mode is VectorizeMode.VECTOR_ENTRY_POINT:
        if wrappers or spec.additional_wrappers:
            raise gymnasium.error.Error(
                'vectorization_mode="vector_entry_point" has no single envs to put wrappers on. '
                "Wrap the result in gymnasium.wrappers.vector instead."
            )
        envs = HostedVectorEnv(_vector_factory(spec, env_kwargs), num_envs, **arguments)
    elif spec.entry_point is None:
        raise gymnasium.error.Error(f"{spec.id} has no entry point for a single env.")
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


def _vector_factory(spec: EnvSpec, env_kwargs: dict[str, Any]) -> Callable[..., Any]:
    if spec.vector_entry_point is None:
        raise gymnasium.error.Error(f'{spec.id} has no vector entry point; use the mode "async".')
    limit = {} if spec.max_episode_steps is None else {"max_episode_steps": spec.max_episode_steps}
    return functools.partial(_make_vector, spec.vector_entry_point, limit | env_kwargs)


def _make_vector(entry_point: Any, env_kwargs: dict[str, Any], num_envs: int) -> Any:
    create: Any = entry_point if callable(entry_point) else load_env_creator(entry_point)
    return create(num_envs=num_envs, **env_kwargs)


def _mode(mode: VectorizeMode | str | None) -> VectorizeMode:
    try:
        return VectorizeMode("async" if mode is None else mode)
    except ValueError:
        modes = [member.value for member in VectorizeMode]
        raise ValueError(f"vectorization_mode must be one of {modes}; found {mode!r}.") from None
