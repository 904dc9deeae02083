"""Where each env's random streams start: the script's seeds hold, and unseeded streams differ.

A fork copies every generator's state, so all envs would draw alike from one that nobody seeded. A
fresh worker has none of the script's seeds. So the parent reads its generators, and tells both.
"""

import collections
import hashlib
import itertools
import random
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv.introspection import enclosed, global_generators, namespace, package_of
from vecenv.isolation.env_code import EnvCode
from vecenv.isolation.user_code import is_users, user_modules, walk

# NumPy takes 128 bits from the system, and torch 53 or more. People write shorter seeds.
_LONGEST_NUMPY_SEED, _LONGEST_TORCH_SEED = 96, 32
_DRAWING_WORD = re.compile(
    "rand(?!om$)|sample|multinomial|bernoulli|normal_?$|uniform|poisson|exponential|dropout|rvs",
    re.IGNORECASE,
)
_DRAWS_FROM = {"torch": "torch", "scipy": "np.random"}

_batches = itertools.count()


class Randomness(NamedTuple):
    """What the envs inherit of the script's generators."""

    seed: int
    """A seed that is derived from the state of the script's `random`."""
    states: dict[str, Any]
    """By name, the states of NumPy's and torch's global generators, if the script has seeded them.
    Every factory draws from these."""
    unseeded: frozenset[int] = frozenset()
    """The entropy of each other NumPy generator that envs have in common, and nobody seeded."""

    @classmethod
    def of_the_script(cls, env_fns: Sequence[Callable]) -> "Randomness":
        """Read this process's generators, and those that the factories capture, and change none."""
        states: dict[str, Any] = {}
        torch, numpys = sys.modules.get("torch"), np.random.mtrand.get_bit_generator()
        if type(numpys) is np.random.MT19937 and _entropy(numpys) is None:
            states["np.random"] = numpy_state()
        generator = getattr(torch, "default_generator", None)
        if generator and generator.initial_seed().bit_length() <= _LONGEST_TORCH_SEED:
            states["torch"] = torch_state(torch)
        # Python's generator does not tell whether it was seeded, so its state is the seed either
        # way. Unless the script seeds others, two batches that it builds in a row must differ.
        source = random.getstate(), 0 if states else next(_batches)
        return cls(_seed_from(source), states, _unseeded(env_fns))

    def first_seeds(self) -> dict[str, int]:
        """By global generator, a seed. Until `reset(seed=)`, env `i` is seeded with it plus `i`."""
        inherited = {name: _seed_from(state) for name, state in self.states.items()}
        return dict.fromkeys(("random", "np.random", "torch"), self.seed) | inherited

    def set_apart(self, values: Iterable[object], env: int) -> None:
        """Give the unseeded generators among these values streams that are this env's own."""
        for generator in _bit_generators(values) if self.unseeded else ():
            if (entropy := _entropy(generator)) in self.unseeded:
                sequence = np.random.SeedSequence(entropy, spawn_key=(self.seed, env))
                generator.state = type(generator)(sequence).state


def _seed_from(state: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(state).encode()).digest()[:4], "little") >> 1


def numpy_state() -> tuple:
    """The state of `np.random`, in a form that can be compared."""
    name, key, *rest = np.random.mtrand._rand.get_state()
    return name, key.tobytes(), *rest  # type: ignore[attr-defined]


def torch_state(torch: Any) -> bytes:
    """The state of torch's global generator, in a form that can be compared."""
    return torch.default_generator.get_state().numpy().tobytes()


def global_generator_of(value: object) -> str | None:
    """The name of the global generator that a value is, or is a method of. Otherwise None."""
    names = {id(each): name for name, each in global_generators().items()}
    names[id(np.random.mtrand.get_bit_generator())] = "np.random"
    is_method = "method" in type(value).__name__
    return names.get(id(getattr(value, "__self__", None) if is_method else value))


def global_generators_in(env_code: EnvCode) -> set[str]:
    """The global generators that an env's code may draw from in ways that are not intercepted."""
    names = set(filter(None, map(global_generator_of, env_code.foreign.values())))
    if any(map(_DRAWING_WORD.search, env_code.words)):
        libraries = set(map(_library_of, env_code.foreign.values()))
        names.update(name for library, name in _DRAWS_FROM.items() if library in libraries)
    return names


def _library_of(value: object) -> str:
    about = namespace(value)
    name = about.get("__package__") or about.get("__module__") or getattr(value, "__module__", "")
    return package_of(name)


def module_values() -> Iterator[object]:
    """The globals and class attributes of the user's modules, and of those that define envs."""
    for module in user_modules():
        for name, value in list(namespace(module).items()):
            if issubclass(type(value), type):
                is_at_home = value.__module__ == namespace(module).get("__name__")
                yield from list(vars(value).values()) if is_at_home else ()
            elif not str(name).startswith("__"):
                yield value


def factory_values(factory: Callable) -> Iterator[object]:
    """A factory, the values that it captures, and the globals that it names."""
    for part in walk(factory):
        if type(part) is types.FunctionType:
            yield from (*enclosed(part).values(), *(part.__defaults__ or ()))
            if is_users(part.__globals__.get("__name__")):
                yield from map(part.__globals__.get, part.__code__.co_names)
    yield factory


def _unseeded(env_fns: Sequence[Callable]) -> frozenset[int]:
    """The entropy of each unseeded NumPy generator that more than one env can reach."""
    values = list(module_values())
    holders = collections.Counter(dict.fromkeys(map(_entropy, _bit_generators(values)), 2))
    factories = {id(factory): factory for factory in env_fns}
    for key, count in collections.Counter(map(id, env_fns)).items():
        captured = _bit_generators(factory_values(factories[key]))
        holders.update(dict.fromkeys(map(_entropy, captured), count))
    written = {value for value in values if type(value) is int}  # A long seed in a constant.
    return frozenset(each for each, count in holders.items() if each and count > 1) - written


def _bit_generators(values: Iterable[object]) -> Iterator[np.random.BitGenerator]:
    for part in (part for value in values for part in walk(value)):
        if type(part) in (np.random.Generator, np.random.RandomState):
            part = part.bit_generator if type(part) is np.random.Generator else part._bit_generator
        if issubclass(type(part), np.random.BitGenerator) and not global_generator_of(part):
            yield part


def _entropy(generator: np.random.BitGenerator) -> int | None:
    """What the system gave a generator that nobody seeded, and None for any other."""
    sequence = getattr(generator, "_seed_seq", None)
    entropy = None if getattr(sequence, "spawn_key", ()) else getattr(sequence, "entropy", None)
    return entropy if type(entropy) is int and entropy.bit_length() > _LONGEST_NUMPY_SEED else None
