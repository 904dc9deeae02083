"""Calls a worker's factories, so that each env starts as it would in a process of its own."""

import functools
import pickle
from collections.abc import Callable, Collection, Sequence
from typing import Any

from vecenv.isolation.randomness import factory_values, global_generators_in, module_values
from vecenv.isolation.signs import Watch
from vecenv.shm.messages import Build
from vecenv.slices.generators import Generators
from vecenv.workers.script import Script


class StateInProcess(BaseException):
    """Stops the building of a slice, whose envs are to get a process each. It is no env's error."""


class Factories(Sequence[Callable]):
    """One for each env in `ids`. A forked worker has `script`, and a fresh one the job's recipe.

    The envs are watched for signs that they keep state in the process. That ends with their first
    resets, but for a look now and then.
    """

    def __init__(
        self, ids: range, job: Build, script: Script | None, generators: Generators
    ) -> None:
        self._ids, self._job, self._script, self._generators = ids, job, script, generators
        self._watch = Watch()
        self._watching = job.watch and len(ids) > 1
        self._built: set[int] = set()
        self._unreset = set(ids)
        self._has_new_code = False
        self._reviews = 0
        if self._watching:
            self._watch.intercept_calls()

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        return functools.partial(self._build, self._ids[index])

    def _build(self, env: int, *arguments: Any, **keywords: Any) -> Any:
        is_first = env not in self._built
        # Here, and not straight after the last env was built: that one is now closed in any case.
        if is_first and (self._has_new_code or _is_worth_a_look(len(self._built))):
            self.look()
        factory, randomness = self._factory(env, is_first), self._job.randomness
        assert randomness is not None
        if randomness.unseeded:
            randomness.set_apart(
                [*factory_values(factory), *(() if self._built else module_values())], env
            )
        self._built.add(env)
        with self._generators.building(env, again=not is_first or self._job.restarts > 0):
            instance = factory(*arguments, **keywords)
        if len(self._ids) > 1 and (reach := self._watch.add(factory, instance)):
            self._generators.expect(global_generators_in(reach))
            self._has_new_code = True
        return instance

    def _factory(self, env: int, is_first: bool) -> Callable:
        """Unless the env is alone in its process, what its factory captures is a copy."""
        if self._script is None:
            return pickle.loads(self._job.recipe.factories[env])
        factory, copies = self._script.env_fns[env], self._script.copies
        return factory if copies is None or (is_first and len(self) == 1) else copies.of(factory)

    def look(self) -> None:
        """Raises `StateInProcess` if the envs that were built so far give a sign."""
        self._has_new_code = False
        if sign := self._sign(self._watch.look, f"env {self._ids.start + len(self._built) - 1}"):
            raise StateInProcess(sign)

    def after_reset(self, envs: Collection[int]) -> str | None:
        """A sign that these envs' first resets gave."""
        if not (self._watching and self._unreset):
            return None
        self._unreset.difference_update(envs)
        if not self._unreset:
            self._watch.stop_intercepting()
        elif len(envs) <= 1 and not _is_worth_a_look(len(self) - len(self._unreset)):
            return None
        return self._sign(self._watch.look, "an env")

    def review(self) -> str | None:
        """Call this now and then during steps. It looks for a sign ever more seldom."""
        self._reviews += 1
        self._watch.stop_intercepting()
        return (
            self._sign(self._watch.look_at_values, "an env")
            if _is_worth_a_look(self._reviews)
            else None
        )

    def _sign(self, look: Callable[[], str | None], who: str) -> str | None:
        if not (self._watching and (sign := look())):
            return None
        self._watching = False
        self._watch.stop_intercepting()
        return f"{who} {sign}"


def _is_worth_a_look(count: int) -> bool:
    """True for 1, 2, 4, 8 and so on, so that looking takes no time to speak of."""
    return count.bit_count() == 1
