"""One rollout of some envs: asks the policy for actions, and stores what comes of them."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vecenv.collector.actor import Actor
from vecenv.collector.nests import Path, filled, leaves, name_of
from vecenv.errors import InvalidResult, VecEnvError
from vecenv.fronts.infos import per_env
from vecenv.shm.checks import conformed, picked
from vecenv.shm.results import Results
from vecenv.shm.rollouts import Arrays, Forms
from vecenv.shm.spaces import Leaf, SpaceTree, from_tensor, same_but_for_unit_axes
from vecenv.system.limits import spare_address_space, spare_memory

REWARDS, TERMINATED, TRUNCATED, SCORES = ("rewards",), ("terminated",), ("truncated",), ("scores",)
_SMALL_BYTES = 1 << 24  # A batch of this size is not worth asking the system about.

Endings = dict[tuple[int, int], tuple[Any, dict[str, Any]]]
"""The last observation and info of each episode that ended, by its step and its env's column."""


class Task(NamedTuple):
    """What a rollout is to do, for all the envs."""

    steps: int
    num_envs: int
    entropy: tuple[int, int]
    """The collector's seed and the rollout's number, from which the policy's seeds are derived."""
    state: Arrays
    """The policy's recurrent state at the start, with a row for each env."""
    reads_scores: bool
    """Whether to keep `info["reward"]`, where an `AtariEnv` has its unclipped reward."""
    in_workers: bool
    """Whether the policy runs in the workers, and not in the caller's process."""

    def seed(self, first_env: int, first_step: int) -> np.random.SeedSequence:
        """The seed of the policy that acts for the envs from `first_env` on."""
        return np.random.SeedSequence(self.entropy, spawn_key=(first_env, first_step))


class Ends(NamedTuple):
    """The steps that ended an episode, with an entry for each in every field."""

    steps: np.ndarray
    envs: np.ndarray
    infos: list[dict[str, Any]]
    observations: list[np.ndarray] | None
    """An array for each leaf of the space. None if the simulator keeps no final observations."""


class Rollout:
    """Call `act` and then `store` for each step, and for each group of `rows` among the envs.

    Every array has the step as its first axis, and the env as its second. The recurrent state has
    two rows instead, which even and odd steps write in turn.

    Args:
        task: What to do.
        actor: Who acts.
        trees: One env's observation space and action space.
        envs: The ids of the envs.
        observations: The envs' observations at the start.
        allocate: Makes the arrays, once the policy has shown what it returns.
    """

    def __init__(
        self,
        task: Task,
        actor: Actor,
        trees: tuple[SpaceTree, SpaceTree],
        envs: range,
        observations: Any,
        allocate: Callable[[Forms], Arrays],
    ) -> None:
        self.arrays: Arrays = {}
        self.endings: Endings = {}
        self._task, self._actor, self._envs, self._allocate = task, actor, envs, allocate
        self._tree, self._action_tree = trees
        self._observed = {("obs", *leaf.path): leaf for leaf in self._tree.leaves}
        self._actions = {("actions", *leaf.path): leaf for leaf in self._action_tree.leaves}
        self._first = {path: leaf.pick(observations) for path, leaf in self._observed.items()}
        self._initial = initial_arrays(actor.initial_state)
        self._templates = dict(leaves(actor.initial_state, ("state",))) if self._initial else {}
        self._expected: list[Path] = []

    def act(self, step: int, rows: slice) -> Any:
        """Call the policy, store what it returns, and return the actions for the envs."""
        arrays, count = self.arrays, len(self._envs[rows])
        # The policy gets copies, which it may change or keep.
        seen = [(arrays[p][step] if step else self._first[p])[rows].copy() for p in self._observed]
        state = (self._state_at(step, rows),) if self._initial else ()
        returned = self._call_policy(self._tree.join(seen, ()), *state)
        actions, outputs = self._taken_apart(returned)
        if not arrays:
            self._begin(outputs, count)
        elif [*outputs] != self._expected:
            self._require_the_same_outputs(outputs)
        for path, value in outputs.items():
            row = self.arrays[path][(step + 1) % 2 if path[0] == "state" else step, rows]
            if value.dtype != row.dtype or value.shape != row.shape:
                source = "initial_state makes" if path[0] == "state" else "earlier steps made"
                raise InvalidResult(
                    f"The policy's {name_of(path)} is {value.dtype} of shape {value.shape}, and "
                    f"{source} it {row.dtype} of shape {row.shape}."
                )
            row[...] = value
        return actions

    def _call_policy(self, *arguments: Any) -> Any:
        policy, params, _ = self._actor
        if (torch := sys.modules.get("torch")) is None:
            return policy(params, *arguments)
        # Inference mode is a tenth faster, but a learner could use no tensor that it leaves behind.
        with torch.inference_mode() if self._task.in_workers else torch.set_grad_enabled(False):
            return policy(params, *arguments)

    def _state_at(self, step: int, rows: slice) -> Any:
        """The recurrent state, with tensors where `initial_state` has tensors."""
        values = {}
        for path, template in self._templates.items():
            start = self._task.state[path][self._envs.start : self._envs.stop]
            own = (self.arrays[path][step % 2] if step else start)[rows]
            values[path] = getattr(template, "new_tensor", np.array)(own)
        return filled(self._actor.initial_state, ("state",), values)

    def _taken_apart(self, returned: Any) -> tuple[Any, Arrays]:
        """The actions with arrays for their tensors, and all that the policy returned by path."""
        if not isinstance(returned, tuple):
            returned = returned, {}
        if len(returned) != 2 + bool(self._initial) or not isinstance(returned[1], dict):
            wanted = "(actions, extras, state)" if self._initial else "(actions, extras)"
            hint = "" if self._initial or len(returned) != 3 else " A state needs initial_state=."
            raise InvalidResult(
                f"The policy must return {wanted}, where extras is a dict that may be empty; found "
                f"({', '.join(type(each).__name__ for each in returned)}).{hint}"
            )
        actions, outputs = [], {}
        for path, leaf in self._actions.items():
            actions.append(_action_leaf(leaf, returned[0]))
            outputs[path] = _numbers(path, actions[-1])
        for name, value in returned[1].items():
            outputs["extras", name] = _numbers(("extras", name), value)
        for path, value in leaves(returned[2], ("state",)) if self._initial else ():
            outputs[path] = _numbers(path, value)
        return self._action_tree.join(actions, ()), outputs

    def _begin(self, outputs: Arrays, count: int) -> None:
        """Check the policy's first outputs, and make the arrays."""
        task, size = self._task, len(self._envs)
        forms: Forms = {}
        for path, value in outputs.items():
            if path[0] != "state":
                _require_rows(path, value, count, self._actions.get(path))
                forms[path] = (task.steps, size, *value.shape[1:]), value.dtype
        for path, value in self._initial.items():
            forms[path] = (2, size, *value.shape), value.dtype
        forms |= known_forms(self._tree, task.steps, size, task.reads_scores)
        require_room(forms, task.steps, task.num_envs)
        self.adopt(self._allocate(forms))
        for path, first in self._first.items():
            self.arrays[path][0] = first
        self._require_the_same_outputs(outputs)

    def adopt(self, arrays: Arrays) -> None:
        """Go on in these arrays, which may hold the steps of a worker that was lost."""
        self.arrays = arrays
        self._expected = [path for path in arrays if path[0] in ("actions", "extras", "state")]

    def _require_the_same_outputs(self, outputs: Arrays) -> None:
        for path in (*self._expected, *outputs):
            if (path in outputs) != (path in self._expected):
                source = "initial_state" if path[0] == "state" else "its first step"
                raise InvalidResult(
                    f"The policy returned {name_of(path)}, which {source} lacks."
                    if path in outputs
                    else f"The policy returned no {name_of(path)}, which {source} has."
                )

    def stored_actions(self, step: int) -> Any:
        """The actions that `act` stored for this step."""
        return self._action_tree.join([self.arrays[path][step] for path in self._actions], ())

    def store(self, step: int, rows: slice, results: Results) -> Endings:
        """Store the results of a step, and return the endings among them."""
        arrays, (observations, rewards, terminated, truncated, infos, final) = self.arrays, results
        if rewards.ndim > 1:
            raise InvalidResult(
                f"A Collector needs one number as each reward; found the shape {rewards.shape[1:]}."
                " Have a wrapper combine them."
            )
        for path, leaf in self._observed.items():
            arrays[path][step + 1, rows] = leaf.pick(observations)
        arrays[REWARDS][step, rows] = rewards
        arrays[TERMINATED][step, rows] = terminated
        arrays[TRUNCATED][step, rows] = truncated
        if self._task.reads_scores:
            arrays[SCORES][step, rows] = [info.get("reward", 0.0) for info in per_env(infos)]
        if final is None:
            return {}
        columns = range(len(self._envs))[rows]
        ended = zip(final.rows.tolist(), final.observations, per_env(final.infos), strict=True)
        endings = {(step, columns[row]): (observation, info) for row, observation, info in ended}
        for (_, column), (_, info) in endings.items():
            for path, value in self._initial.items():
                arrays[path][(step + 1) % 2, column] = value
            if self._task.reads_scores:
                arrays[SCORES][step, column] = info.get("reward", 0.0)
        self.endings.update(endings)
        return endings

    def ends(self) -> Ends:
        """The endings of the finished rollout, as columns."""
        steps, columns = np.array([*self.endings], np.intp).reshape(-1, 2).T
        infos = [info for _, info in self.endings.values()]
        # A step that a restart took the place of leads to the observation that it began with.
        finals = [self.arrays[path][steps, columns] for path in self._observed]
        for k, (observation, info) in enumerate(self.endings.values()):
            if info.get("restarted"):
                continue
            if observation is None:
                return Ends(steps, columns + self._envs.start, infos, None)
            for array, leaf in zip(finals, self._tree.leaves, strict=True):
                value = picked(leaf, observation)
                fits = type(value) is np.ndarray and value.shape == leaf.shape
                array[k] = value if fits else conformed(leaf, value)
        return Ends(steps, columns + self._envs.start, infos, finals)


def _action_leaf(leaf: Leaf, actions: Any) -> Any:
    try:
        return from_tensor(leaf.pick(actions))
    except (LookupError, TypeError):
        raise InvalidResult(
            f"The policy returned no {leaf.name('actions')}. Actions are nested like the action "
            f"space, with a row for each env at each leaf; found a {type(actions).__name__}."
        ) from None


def _numbers(path: Path, value: Any, whose: str = "The policy's ") -> np.ndarray:
    try:
        array = np.asarray(from_tensor(value))
        if array.dtype.kind in "biufc":
            return array
    except (ValueError, TypeError):  # Ragged.
        pass
    raise InvalidResult(
        f"{whose}{name_of(path)} must be an array or a tensor of numbers; found {value!r:.80}."
    )


def _require_rows(path: Path, value: np.ndarray, count: int, action: Leaf | None) -> None:
    if value.shape[:1] != (count,):
        raise InvalidResult(
            f"The policy's {name_of(path)} must have a row for each of the {count} envs whose "
            f"observations it was given; found the shape {value.shape}."
        )
    if action and not same_but_for_unit_axes(value.shape[1:], action.shape):
        raise InvalidResult(
            f"The policy's {name_of(path)} must have the shape {(count, *action.shape)}, for "
            f"{count} envs with {action.space}; found {value.shape}."
        )


def initial_arrays(initial_state: object) -> Arrays:
    """The leaves of one env's `initial_state` by path. There are none for None."""
    found = () if initial_state is None else leaves(initial_state, ("state",))
    return {path: _numbers(("initial_state", *path[1:]), leaf, "") for path, leaf in found}


def known_forms(tree: SpaceTree, steps: int, size: int, reads_scores: bool) -> Forms:
    """The arrays of `size` envs that do not depend on the policy."""
    forms: Forms = {
        ("obs", *leaf.path): ((steps + 1, size, *leaf.shape), np.dtype(leaf.dtype))
        for leaf in tree.leaves
    }
    floats = [REWARDS, SCORES] if reads_scores else [REWARDS]
    forms |= dict.fromkeys(floats, ((steps, size), np.dtype(float)))
    return forms | dict.fromkeys([TERMINATED, TRUNCATED], ((steps, size), np.dtype(bool)))


def require_room(forms: Forms, steps: int, num_envs: int, copies: int = 1) -> None:
    """Raise unless there is memory for `copies` of such arrays of all the envs."""
    per_env = sum(math.prod(shape) // shape[1] * dtype.itemsize for shape, dtype in forms.values())
    needed = copies * per_env * num_envs
    if needed > _SMALL_BYTES and needed > (spare := min(spare_memory(), spare_address_space())):
        raise VecEnvError(
            f"A batch of steps={steps:,} for {num_envs:,} envs needs {needed:,} bytes of shared "
            f"memory, and {spare:,} can be had. Lower steps, or use fewer envs."
        )
