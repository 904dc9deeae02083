"""Works out, after a load, which observations a stack of vector wrappers last returned.

No wrapper tells. So each is shown the latest observations of the layer beneath, in trial steps that
reach no env, and its state is then loaded again.
"""

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vecenv.introspection import global_generators
from vecenv.slices.replaying import same
from vecenv.storage import refilling
from vecenv.storage.attributes import few_children, fields_of, set_fields

logger = logging.getLogger("vecenv")

# These leave observations alone, and a trial step would make them draw a frame.
_DRAWING = frozenset({"RecordVideo", "HumanRendering", "VecVideoRecorder"})
_UPDATING = ("update_running_mean", "training")  # What freezes Gymnasium's and SB3's statistics.
_DEPTH = 4


def latest_observations(stack: list[Any], observations: Any, reload: Callable[[], object]) -> Any:
    """What the outermost wrapper last returned, or None if that cannot be worked out.

    Args:
        stack: The wrappers from the outside in, and then the vector env.
        observations: What the vector env last returned.
        reload: Loads the wrappers' state again, which undoes a trial.
    """
    for wrapper, inner in zip(stack[-2::-1], stack[::-1], strict=False):
        if hasattr(type(wrapper), "latest_observations"):
            observations = wrapper.latest_observations(observations)
        elif type(wrapper).__name__ not in _DRAWING:
            try:
                observations = _by_trial(wrapper, inner, stack, observations, reload)
            except Exception as error:
                logger.warning(
                    "The checkpoint is loaded, but what %s last returned cannot be worked out "
                    "(%r), so load_state_dict returns None. Save the observations too, or give the "
                    "wrapper a method latest_observations(inner_observations).",
                    type(wrapper).__name__,
                    error,
                )
                return None
    return observations


def _by_trial(
    wrapper: Any, inner: Any, stack: list[Any], latest: Any, reload: Callable[[], object]
) -> Any:
    """What one wrapper last returned, given the `latest` observations of the layer beneath."""
    with _trial_steps(wrapper, inner, reload) as step:
        trials = []
        for observations in (latest, _unlike(latest), latest):
            result = step(observations)
            held = dict(_arrays_in(wrapper, stack))
            holders = [{k for k in held if same(held[k], leaf)} for leaf in _leaves(result)]
            trials.append((result, holders))
    if same(result, trials[0][0]):
        return result
    # They depend on earlier ones, as in a frame stack. The wrapper may keep what it returns.
    places = [set.intersection(*each) for each in zip(*(own for _, own in trials), strict=True)]
    if not all(places):
        raise LookupError("its observations depend on earlier ones, and it keeps no copy")
    held = dict(_arrays_in(wrapper, stack))
    found = iter([held[each.pop()].copy() for each in places])
    return _mapped(result, lambda _: next(found))


@contextlib.contextmanager
def _trial_steps(
    wrapper: Any, inner: Any, reload: Callable[[], object]
) -> Iterator[Callable[[Any], Any]]:
    """Gives a function from the observations of `inner` to those of the wrapper's step."""
    generators = refilling.global_states(global_generators())
    fields = fields_of(wrapper)
    names = [name for name, value in fields.items() if value is inner]
    stand_in, actions = _StandIn(inner), copy.deepcopy(wrapper.action_space).sample()
    if _is_sb3s(inner) and wrapper.action_space.shape is not None:  # That space is one env's.
        actions = np.stack([actions] * wrapper.num_envs)

    def step(observations: Any) -> Any:
        stand_in.observations = copy.deepcopy(observations)
        return copy.deepcopy(wrapper.step(actions)[0])

    try:
        set_fields(wrapper, dict.fromkeys(names, stand_in))
        for flag in _UPDATING:
            if flag in fields or hasattr(type(wrapper), flag):
                setattr(wrapper, flag, False)
        yield step
    finally:
        set_fields(wrapper, fields)
        reload()
        refilling.set_global_states(generators)


class _StandIn:
    """An env in which no episode ends, and whose infos have a zero under any key."""

    observations: Any = None

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def step(self, actions: object = None) -> tuple:
        count = self._inner.num_envs
        rewards, ended = np.zeros(count), np.zeros(count, bool)
        if _is_sb3s(self._inner):
            return self.observations, rewards, ended, [_Zeros(()) for _ in range(count)]
        return self.observations, rewards, ended, ended.copy(), _Zeros(count)

    step_wait = step

    def step_async(self, actions: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _Zeros(dict[str, Any]):
    def __init__(self, shape: int | tuple[()]) -> None:
        self._shape = shape

    def __missing__(self, key: str) -> np.ndarray:
        return np.zeros(self._shape)


def _is_sb3s(envs: object) -> bool:
    return hasattr(type(envs), "env_method")


def _mapped(observations: Any, function: Callable[[Any], Any]) -> Any:
    """The nest of observations, with `function` applied to each array in it."""
    if isinstance(observations, dict):
        return {key: _mapped(value, function) for key, value in observations.items()}
    if isinstance(observations, tuple):
        return tuple(_mapped(value, function) for value in observations)
    return function(observations)


def _leaves(observations: Any) -> list[Any]:
    leaves: list[Any] = []
    _mapped(observations, leaves.append)
    return leaves


def _unlike(observations: Any) -> Any:
    """Other observations, which the same space is likely to contain."""

    def other(leaf: Any) -> Any:
        kind = leaf.dtype.kind if isinstance(leaf, np.ndarray) else "O"
        if kind == "f":
            return leaf / 2 + 0.125
        return (leaf == 0).astype(leaf.dtype) if kind in "biu" else leaf

    return _mapped(observations, other)


def _arrays_in(value: object, stack: list[Any], place: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    for key, child in few_children(value) if len(place) < _DEPTH else ():
        if isinstance(child, np.ndarray):
            yield (*place, key), child
        elif not isinstance(child, _StandIn) and not any(child is layer for layer in stack):
            yield from _arrays_in(child, stack, (*place, key))
