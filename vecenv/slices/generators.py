"""Gives each env of a worker its own state of Python's, NumPy's and torch's global generators.

A generator holds one env's state at a time. Until it is seen to be in use, nothing is swapped, and
the first use is noticed in one of three ways:

- The functions of `random` and `np.random` are wrapped, and swap in the running env's state first.
- torch's, and whatever goes round those functions as SciPy does, cannot be wrapped. They are
  `expect`ed if the env's code names them. A worker's first envs are also given their state
  regardless, up to their first few steps.
- Later, a look now and then finds any other use. That is after the fact, and gives a warning.

Once one is in use, the worker steps its envs one by one. The generators of torch's GPUs are shared
within a worker.

A collector's policy has states of its own too. It keeps a generator for as long as no env uses it.
"""

import contextlib
import functools
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from vecenv.isolation.interception import intercepted, is_importing
from vecenv.isolation.randomness import Randomness, numpy_state, torch_state
from vecenv.shm.channel import ACTIVITY, read_activity
from vecenv.system.processes import at_fork

Step = Callable[[Sequence[int], Sequence[Any]], None]

_TRIAL_ENVS = 32
_TRIAL_STEPS = 3
_REVIEWS_PER_LOAN = 10  # Taking a generator from the policy costs as much as a cheap step.
_POLICY = -1  # In place of an env's id.


class _Generator:
    """`get` gives a state that can be compared and pickled."""

    def __init__(self, name: str, get: Callable[[], Any], put: Callable, seed: Callable) -> None:
        self.name, self.get, self.put, self.seed = name, get, put, seed
        self.states: dict[int, Any] = {}
        """Of each env that has used it. Any other starts from its seed."""
        self.seeded_itself: set[int] = set()
        self.in_use = self.was_called = False
        self.owner: int | None = None
        self._given = get()

    def take_back(self) -> None:
        """Keep the owner's state, if it has moved on."""
        if (state := self.get()) != self._given:
            self.in_use, self._given = self.in_use or self.owner != _POLICY, state
            if self.owner is not None:
                self.states[self.owner] = state

    def hand_to(self, env: int, seed: int) -> None:
        if env == self.owner:
            return
        self.take_back()
        if env in self.states:
            self._given = self.states[env]
            self.put(self._given)
        else:
            self.seed(seed)
            self._given = self.get()
        self.owner = env

    def adopt(self, env: int | None) -> None:
        if env is not None:
            self.owner, self.states[env] = env, self._given

    def forget(self, env: int) -> None:
        if env == self.owner:
            self.take_back()
            self.owner = None
        self.states.pop(env, None)


class Generators:
    """Without `randomness`, in the caller's process, the generators are left alone."""

    def __init__(self, ids: range, words: Any, randomness: Randomness | None) -> None:
        self._ids, self._words = ids, words
        self._all: dict[str, _Generator] = {}
        self._seeds: dict[int, int] = {}
        self._start = randomness or Randomness(0, {})
        self._first_seeds = self._start.first_seeds()
        self._expected: set[str] = set()
        self._building = False
        self._trial_steps, self._reviews = _TRIAL_STEPS, 0
        self._env: int | None = None
        self._wrappers = contextlib.ExitStack()
        self._is_shared = len(ids) > 1
        """Whether the generators have several users: envs, or an env and a policy."""
        self.one_by_one = randomness is not None and self._is_shared
        """Whether steps must go through `step_each`."""
        if randomness is not None:
            self._add(random, _pythons())
            self._add(np.random, _numpys())
            # An env's child must not follow the worker's note.
            at_fork(after_in_child=lambda: setattr(self, "_words", None))

    def _add(self, module: Any, generator: _Generator) -> None:
        self._all[generator.name] = generator
        # Numba knows these functions by their identity, from when it was imported.
        names = () if "numba" in sys.modules else set(module.__all__) - {"default_rng"}
        wrappers = {
            name: self._wrapped(function, generator, module.__name__, name)
            for name in names
            if callable(function := getattr(module, name)) and not isinstance(function, type)
        }
        self._wrappers.enter_context(intercepted(module, wrappers))

    def _wrapped(self, function: Callable, generator: _Generator, home: str, name: str) -> Callable:
        @functools.wraps(function)
        def for_the_running_env(*args: Any, **kwargs: Any) -> Any:
            env = read_activity(self._words[ACTIVITY])[1] if self._words is not None else None
            if env is not None:
                self._hand(generator, env)
                generator.was_called = True
                if name == "seed" and self._building and not is_importing():
                    generator.seeded_itself.add(env)
            return function(*args, **kwargs)

        for_the_running_env.__module__, for_the_running_env.__qualname__ = home, name  # For pickle.
        return for_the_running_env

    def _hand(self, generator: _Generator, env: int) -> None:
        generator.hand_to(env, self._seeds.get(env, self._first_seeds[generator.name] + env))

    def _find_torch(self) -> None:
        torch = sys.modules.get("torch")
        if "torch" not in self._all and hasattr(torch, "default_generator") and self._all:
            self._all["torch"] = generator = _torchs(torch)
            generator.adopt(self._env)  # That env has imported it, and may have seeded it.

    def enter(self, env: int) -> None:
        """Call this before anything is asked of an env, but for a step."""
        self._find_torch()
        self._env = env
        on_trial = self._trial_steps and env < self._ids.start + _TRIAL_ENVS
        for generator in self._all.values():
            if generator.in_use or on_trial or len(self._ids) == 1:
                self._hand(generator, env)

    @contextlib.contextmanager
    def building(self, env: int, again: bool) -> Iterator[None]:
        """Surrounds a factory's call, which draws from the states that the script left.

        Afterwards each env has streams of its own, or all would play the same episodes. So has an
        env that is built `again`, or it would repeat its own.
        """
        if not self._all:
            yield
            return
        self._find_torch()
        self._seeds.pop(env, None)
        for name, generator in self._all.items():
            generator.forget(env)
            if name in self._start.states:
                generator.states[env] = self._start.states[name]
        self.enter(env)
        self._building, before = True, _torchs_seed()
        try:
            yield
        finally:
            self._building = False
        self._find_torch()
        if _torchs_seed() != before and _torchs_seed() < 2**32:
            self._all["torch"].seeded_itself.add(env)
        for name in self._start.states.keys() & self._all.keys():
            if env not in self._all[name].seeded_itself:
                self._all[name].forget(env)
        if again:
            self.seed(env, random.SystemRandom().getrandbits(31))

    def expect(self, names: Iterable[str]) -> None:
        """The envs may draw from these generators at any time, with no wrapper to notice it."""
        self._expected.update(names)

    def end_construction(self) -> None:
        """Imports and constructors often draw, which is no reason to slow every step."""
        self._find_torch()
        for name, generator in self._all.items():
            generator.take_back()
            generator.in_use = name in self._expected

    def seed(self, env: int, seed: int) -> None:
        """For `reset(seed=)`. A generator that the env's factory seeded goes on from that."""
        self._seeds[env] = seed
        for generator in self._all.values():
            if env not in generator.seeded_itself:
                generator.forget(env)
        if "torch" in self._all:  # The envs share those of the GPUs.
            sys.modules["torch"].cuda.manual_seed_all(seed % 2**63)

    def seed_policy(self, seed: np.random.SeedSequence) -> None:
        """Start the streams of a collector's policy again."""
        self._find_torch()
        if not self._is_shared:
            self._is_shared = self.one_by_one = True
        self._seeds[_POLICY] = seed.generate_state(1).item()
        for generator in self._all.values():
            generator.forget(_POLICY)

    def enter_policy(self) -> None:
        """Call this before the policy acts."""
        if "torch" not in self._all:
            self._find_torch()
        for k, generator in enumerate(self._all.values()):
            if generator.owner != _POLICY:
                self._notice_first_use(generator)
                generator.hand_to(_POLICY, self._seeds[_POLICY] + k)  # Their algorithm is the same.

    def leave_policy(self) -> None:
        """Call this after the policy has acted, and before a step."""
        if len(self._ids) == 1 and "torch" in self._all:  # Nothing has read a lone env's code.
            self._hand(self._all["torch"], self._ids.start)

    def step_each(self, step: Step, ids: Sequence[int], actions: Sequence[Any]) -> None:
        size = len(ids) if len(self._ids) == 1 else 1  # A hosted simulator is one user.
        for k in range(0, len(ids), size):
            self.enter(ids[k])
            step(ids[k : k + size], actions[k : k + size])
        if self._trial_steps:
            self.review()
            self._trial_steps -= 1
            self.one_by_one = self._trial_steps > 0 or self._any_in_use()

    def review(self) -> None:
        """Look for a first use."""
        self._find_torch()
        self._reviews += 1
        for generator in self._all.values():
            if generator.owner != _POLICY:
                self._notice_first_use(generator)
            elif self._reviews % _REVIEWS_PER_LOAN == 0:
                generator.take_back()
                generator.owner = None  # So that a draw in the next step counts as an env's.
        self.one_by_one |= self._any_in_use()

    def _notice_first_use(self, generator: _Generator) -> None:
        if generator.in_use or not self._is_shared:
            return
        generator.take_back()
        if generator.in_use:
            self.one_by_one = True
            was_its_own = generator.name == "torch" and len(self._ids) == 1
            if not (generator.was_called or self._trial_steps or was_its_own):
                warnings.warn(
                    f"One of envs {self._ids[0]}-{self._ids[-1]} has begun to draw from the global "
                    f"generator of {generator.name}. Each has its own from now on, but the draws "
                    "so far depended on num_workers. To avoid that, seed it in the env's reset().",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def _any_in_use(self) -> bool:
        return self._is_shared and any(each.in_use for each in self._all.values())

    def save(self, env: int) -> dict[str, Any]:
        """All that an env's later draws depend on."""
        for name, generator in self._all.items():
            generator.take_back()
            if name in self._start.states and env not in self._seeds:  # It has a seed of its own.
                self._hand(generator, env)
                generator.adopt(env)
        return {
            "seed": self._seeds.get(env, self._start.seed + env),
            "states": {n: each.states[env] for n, each in self._all.items() if env in each.states},
            "seeded_itself": [n for n, each in self._all.items() if env in each.seeded_itself],
        }

    def load(self, env: int, saved: dict[str, Any]) -> None:
        self._find_torch()
        self._seeds[env] = saved["seed"]
        for name, generator in self._all.items():
            generator.forget(env)
            generator.seeded_itself.discard(env)
            generator.seeded_itself.update([env] if name in saved["seeded_itself"] else [])
            if name in saved["states"]:
                generator.states[env] = saved["states"][name]
        if saved["states"] and self._all:  # Otherwise a planner's every rollout would be on trial.
            self._trial_steps, self.one_by_one = _TRIAL_STEPS, self._is_shared
        self.enter(env)


class PolicyGenerators:
    """Within `with`, the caller's global generators have the states of a collector's policy."""

    def __init__(self, seed: np.random.SeedSequence) -> None:
        torch = sys.modules.get("torch")
        self._all = [_pythons(), _numpys(), *([_torchs(torch)] if torch else [])]
        self._others = [generator.get() for generator in self._all]
        """The states that are set aside: the policy's, or within `with` the caller's."""
        for k, generator in enumerate(self._all):
            generator.seed(seed.generate_state(1).item() + k)
        self._swap()

    def _swap(self, *_: object) -> None:
        others, self._others = self._others, [generator.get() for generator in self._all]
        for generator, state in zip(self._all, others, strict=True):
            generator.put(state)

    __enter__ = __exit__ = _swap


def _pythons() -> _Generator:
    return _Generator("random", random.getstate, random.setstate, random.seed)


def _numpys() -> _Generator:
    own: Any = np.random.mtrand._rand

    def put(state: Any) -> None:
        own.set_state((state[0], memoryview(state[1]).cast("I").tolist(), *state[2:]))

    if type(np.random.mtrand.get_bit_generator()) is not np.random.MT19937:  # The script's choice.
        return _Generator("np.random", lambda: own.get_state(False), own.set_state, np.random.seed)
    return _Generator("np.random", numpy_state, put, lambda number: own.seed(number % 2**32))


def _torchs(torch: Any) -> _Generator:
    own = torch.default_generator
    return _Generator(
        "torch",
        lambda: torch_state(torch),
        lambda state: own.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        lambda number: own.manual_seed(number % 2**63),
    )


def _torchs_seed() -> int:
    """That which torch's generator was last given, or -1 if torch is not loaded."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return generator.initial_seed() if generator else -1
