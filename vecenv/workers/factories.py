"""Calls a worker's factories, so that each env starts as it would in a process of its own."""

import functools
import pickle
from collections.abc import Callable, Collection, Sequence
from typing import Any

from vecenv.isolation.randomness import factory_values, global_generators_in, module_values
from vecenv.isolation.signs import Watch
from vecenv.shm.messages import Build
from vecenv.slices.generators import Generators
from vecenv.workers.room import MemoryForecast, require_room_for_observations
from vecenv.workers.script import Script


class StateInProcess(BaseException):
    """Stops the building of envs that need a process each. It must not pass for an env's error."""


class Factories(Sequence[Callable]):
    """The factories of a worker's envs, each wrapped to give its env its own captures and streams.

    The envs are watched for signs that they keep state in the process: closely up to their first
    resets, and ever more seldom afterwards.

    Args:
        ids: The worker's envs.
        job: The command to build them.
        script: The template's script. A fresh worker has None, and unpickles the job's recipe.
        generators: The envs' states of the global generators.
    """

    def __init__(
        self, ids: range, job: Build, script: Script | None, generators: Generators
    ) -> None:
        self._ids, self._job, self._script, self._generators = ids, job, script, generators
        self._forecast = MemoryForecast(len(ids), job.envs_on_machine)
        self._watch = Watch() if job.randomness and len(ids) > 1 else None
        self._wants_signs = job.watch
        self._built = self._reviews = 0
        self._reset: set[int] = set()
        self._has_new_code = False
        if self._watch and job.watch:
            self._watch.intercept_calls()

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: Any) -> Any:
        """A factory, whose `__wrapped__` is the one that the user gave, if this process has it."""
        env = self._ids[index]
        factory = functools.partial(self._build, env)
        vars(factory)["__wrapped__"] = self._script and self._script.env_fns[env]
        return factory

    def _build(self, env: int, *arguments: object, **keywords: object) -> Any:
        job, is_first = self._job, env == self._ids.start + self._built
        # The previous env is checked only now, when the slice holds it and so will close it.
        if is_first and (self._has_new_code or _is_check_due(self._built)):
            self.check_signs()
        factory = self._factory(env, is_first)
        if job.randomness and job.randomness.unseeded:
            in_modules = () if self._built else module_values()
            job.randomness.set_apart([*factory_values(factory), *in_modules], env)
        self._built += is_first
        with self._generators.building(env, again=not is_first or job.restarts > 0):
            instance = factory(*arguments, **keywords)
        if self._watch and (env_code := self._watch.add(factory, instance)):
            self._generators.expect(global_generators_in(env_code))
            self._has_new_code = True
        if is_first and _is_check_due(self._built) and not (job.restarts or job.hosted):
            self._require_room(instance)
        return instance

    def _factory(self, env: int, is_first: bool) -> Callable:
        """The user's factory: a copy, unless this is the first and only env of its process."""
        if self._script is None:
            return pickle.loads(self._job.recipe.factories[env])
        factory, copies = self._script.env_fns[env], self._script.copies
        return factory if copies is None or (is_first and len(self) == 1) else copies.of(factory)

    def _require_room(self, instance: Any) -> None:
        try:
            if self._built == 1:
                in_worker = self._job.randomness is not None
                require_room_for_observations(instance, self._job.envs_on_machine, in_worker)
            self._forecast.check(self._built)
        except Exception:
            instance.close()
            raise

    def check_signs(self) -> None:
        """Raises `StateInProcess` if the envs that were built so far give a sign."""
        self._has_new_code = False
        if sign := self._sign(Watch.find_sign):
            raise StateInProcess(sign)

    def after_reset(self, envs: Collection[int]) -> str | None:
        """Check for a sign after these envs were reset, if for the first time, and return it."""
        if not (self._watch and self._wants_signs) or self._reset.issuperset(envs):
            return None
        self._reset.update(envs)
        if len(self._reset) == len(self):
            self._watch.stop_intercepting()
        elif len(envs) == 1 and not _is_check_due(len(self._reset)):
            return None
        return self._sign(Watch.find_sign)

    def review(self) -> str | None:
        """Check for a changed shared value, at ever fewer of the calls. Returns the sign."""
        self._reviews += 1
        return self._sign(Watch.find_changed_value) if _is_check_due(self._reviews) else None

    def _sign(self, find: Callable[[Watch], str | None]) -> str | None:
        if not (self._watch and self._wants_signs and (sign := find(self._watch))):
            return None
        self._wants_signs = False
        self._watch.stop_intercepting()
        return f"an env {sign}"


def _is_check_due(count: int) -> bool:
    """True for 1, 2, 4, 8 and so on, so that checks take no time to speak of."""
    return count.bit_count() == 1
