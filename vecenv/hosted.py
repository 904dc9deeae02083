"""The front for batched simulators, each worker hosting a Gymnasium `VectorEnv` as its slice."""

from collections.abc import Callable, Iterable
from typing import Any

from gymnasium.vector import VectorEnv

from vecenv.engine.core import Calls
from vecenv.engine.description import own_mode
from vecenv.fronts.arguments import reset_arguments
from vecenv.vector import AsyncVectorEnv

_WHOLE = "A hosted VectorEnv runs only as a whole"
_REMEDY = 'Use vectorization_mode="async" for that.'


class HostedVectorEnv(AsyncVectorEnv):
    """Each worker hosts one batched simulator, `vector_fn(num_envs=n)`, for its share of the envs.

    The share that starts at env i is seeded with `seed + i`. So results depend on `num_workers`,
    unless the simulator gives its envs consecutive seeds, as ale-py's does.

    - Whatever concerns single envs is refused: `reset_mask`, a seed per env, calls and attributes,
      `wrappers`, recordings, checkpoints and `observation_mode="different"`. A `Pool` cannot host
      one.
    - The simulator resets by itself, in the mode of its metadata. Another `autoreset_mode` is
      refused.
    - Rewards become float64. Every info key gets a mask, and a value that is no batch goes to every
      env. `info["env_id"]` counts through all shares. Errors name the first env of the share.
    - Each step returns all envs, so a simulator's own smaller `batch_size` is refused.
    - A restart rebuilds the whole share and truncates its running episodes. If some had just ended,
      theirs restart at once, and the others' next episodes start one step in.

    The simulator need not be a Gymnasium `VectorEnv`. It needs `num_envs`, `reset`, a batched
    `step`, and one env's spaces, as `single_observation_space` and `single_action_space` or else
    without the `single_`. Then:

    - Tensors become NumPy arrays, and actions are tensors on its `device`, if it has one.
    - If it names no autoreset mode, it is taken to reset in the same step, or in the next if it has
      Isaac Gym's `reset_done`.
    - `info["final_obs"]` comes from `final_obs`, `final_observation` or `terminal_observation`, and
      is otherwise None.
    - A single `done` flag is split by `time_outs` or `TimeLimit.truncated` in the info.
    - Of `{"obs": ..., "states": ...}`, for a space that is no `Dict`, all but `obs` goes to the
      info.
    """

    _hosted = True

    def __init__(self, vector_fn: Callable[..., VectorEnv], num_envs: int, **options: Any) -> None:
        if options.get("record_dir") is not None:
            raise ValueError(f"{_WHOLE}, and record_dir= records single envs. {_REMEDY}")
        if options.get("checkpoints"):
            raise ValueError(f"{_WHOLE}, and checkpoints=True logs single envs. {_REMEDY}")
        if options.get("observation_mode", "same") == "different":
            raise ValueError(f'{_WHOLE}, so observation_mode cannot be "different". {_REMEDY}')
        super().__init__([vector_fn] * num_envs, **options)  # type: ignore[list-item]
        own = own_mode(self._engine.description.metadata)
        if "autoreset_mode" in options and own is not self.autoreset_mode:
            self.close()
            raise ValueError(
                f"The hosted VectorEnv resets by itself, in mode {own.value!r}, and autoreset_mode "
                f"is {self.autoreset_mode.value!r}. Pass the same mode to both, or use "
                'vectorization_mode="async".'
            )
        self.autoreset_mode = self.metadata["autoreset_mode"] = own

    def reset_async(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        arguments = reset_arguments(seed, options, self.num_envs)
        if len(arguments) < self.num_envs:
            raise ValueError(f"{_WHOLE}, so it cannot reset only some envs. {_REMEDY}")
        seeds = [own for own, _ in arguments.values()]
        first = seeds[0]
        if seeds != ([None] * len(seeds) if first is None else [*range(first, first + len(seeds))]):
            raise ValueError(f"{_WHOLE}, so it takes one seed and not one for each env. {_REMEDY}")
        super().reset_async(seed, options)

    def render(self) -> tuple[Any, ...]:
        shares = [worker.env_ids for worker in self.workers] or [range(self.num_envs)]
        frames = self._run("render", {share.start: (_render, (len(share),)) for share in shares})
        return tuple(frame for share in frames for frame in share)

    def set_attr(self, name: str, values: Any, env_id: Any = None) -> None:
        raise ValueError(f"{_WHOLE}, so {name!r} cannot be set on single envs. {_REMEDY}")

    def apply(self, function: Callable, /, *args: Any, env_id: Any = None) -> tuple[Any, ...]:
        raise ValueError(f"{_WHOLE}, so no function can be applied to single envs. {_REMEDY}")

    def map(self, function: Callable, items: Iterable[Any], progress: bool = False) -> list[Any]:
        raise ValueError(f"{_WHOLE}, so no function can be mapped over single envs. {_REMEDY}")

    def set_autoreset_options(self, options: Any, env_id: Any = None) -> None:
        raise ValueError(f"{_WHOLE}, and its own resets take no options. {_REMEDY}")

    def _calls(self, env_id: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Calls:
        raise ValueError(f"{_WHOLE}, so {name!r} cannot be asked of single envs. {_REMEDY}")


def _render(envs: VectorEnv, size: int) -> tuple[Any, ...]:
    frames = envs.render()
    return (None,) * size if frames is None else tuple(frames)
