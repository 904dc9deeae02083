"""Holds normalisers still for an evaluation: Gymnasium's, SB3's and ours, vector or not."""

from collections.abc import Iterable
from typing import Any

from gymnasium import Env
from gymnasium.wrappers.utils import RunningMeanStd

from vecenv.slices.scoring import inside_out

_SAVED = "_before_evaluation"


def freeze(wrappers: Iterable[Any]) -> bool:
    """Until `thaw`, no statistics change and no reward is scaled. Says whether any would have."""
    frozen = False
    for wrapper in wrappers:
        if changes := _changes(wrapper):
            vars(wrapper).setdefault(_SAVED, {name: getattr(wrapper, name) for name in changes})
            _set(wrapper, changes)
            frozen = True
    return frozen


def thaw(wrappers: Iterable[Any]) -> None:
    for wrapper in wrappers:
        _set(wrapper, vars(wrapper).pop(_SAVED, {}))


def freeze_env(env: Env) -> bool:
    """`freeze` one env's wrappers, except a normaliser of observations that has yet to see any.

    Such statistics cannot be given to new envs, so scripts such as CleanRL's let them learn anew.
    """
    wrappers = inside_out(env)[1:]
    return freeze(w for w in wrappers if getattr(vars(w).get("obs_rms"), "count", 1) >= 1)


def thaw_env(env: Env) -> None:
    thaw(inside_out(env)[1:])


def _changes(wrapper: Any) -> dict[str, Any]:
    own = vars(wrapper)  # Some wrappers pass reads on to the next.
    if "ret_rms" in own and "norm_reward" in own:  # SB3's VecNormalize
        return {"training": False, "norm_reward": False}
    if "return_rms" in own and hasattr(wrapper, "update_running_mean"):
        # It then divides by exactly 1.
        return {"update_running_mean": False, "return_rms": RunningMeanStd(), "epsilon": 0.0}
    if "obs_rms" in own and hasattr(wrapper, "update_running_mean"):
        return {"update_running_mean": False}
    return {}


def _set(wrapper: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(wrapper, name, value)
