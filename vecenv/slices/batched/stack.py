"""Finds the batched forms of a slice's envs and wrappers, and puts them together."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from vecenv.slices.batched import known
from vecenv.slices.batched.cores.core import Core
from vecenv.slices.batched.layer import Layer, Unbatchable
from vecenv.slices.batched.sources import Source, digest_of, source_of
from vecenv.slices.batched.watch import Watch
from vecenv.slices.batched.wrappers.episodes import Idle
from vecenv.slices.batched.wrappers.formulas import Formula, is_formula

_COST = 4.0  # Of a batched step with no layers, in microseconds.
_WATCHING = 0.9  # To see that the user's code has not changed an object.
_STATISTICS = frozenset({"obs_rms", "return_rms"})
_CODE = _STATISTICS | {"func"}  # The attributes in which a wrapper holds further code.


class Form(NamedTuple):
    layer: type[Layer]
    methods: frozenset[str]
    users: bool = False
    """Whether it runs code of the user's."""


class Stack:
    """The layers of envs that are all built alike. Raises `Unbatchable` if one has no form."""

    def __init__(self, envs: Mapping[int, Any], exposed: bool = False) -> None:
        """`exposed` says that the caller may read or change the envs between any two steps."""
        # A later Gymnasium may mean other things by the same code, and NumPy 1 promotes scalars
        # and arrays differently.
        if not gymnasium.__version__.startswith("1.") or np.__version__.startswith("1."):
            raise Unbatchable("batching needs Gymnasium 1 and NumPy 2")
        with _looking_at(next(iter(envs.values()))):
            chains = {env: _chain(instance) for env, instance in envs.items()}
            forms = _forms(list(chains.values()))
        watched = exposed or any(form.users for form in forms)
        self._layers: list[Layer] = []
        inner: Any = None
        for depth, form in enumerate(forms):
            objects = {env: chain[depth] for env, chain in chains.items()}
            with _looking_at(next(iter(objects.values()))):
                layer = form.layer(objects, inner, watched)
            self._layers.append(layer)
            inner = inner if isinstance(layer, Idle) else layer
        core = self._layers[0]
        assert isinstance(core, Core)
        self.step, self.kind = inner.step, core.kind
        self.fewest = break_even(self._layers)
        self._waiting = set(envs)
        self._watches: dict[int, Watch] = {}
        for env, chain in chains.items() if watched else ():
            named = [(item, form.methods) for item, form in zip(chain, forms, strict=True)]
            core.watches[env], self._watches[env] = Watch(named[:1]), Watch(named[1:])

    def ready(self, ids: Sequence[int]) -> bool:
        """False while one of these envs needs the plain path, as all do at first."""
        if self._watches and not all(map(Watch.intact, map(self._watches.__getitem__, ids))):
            return False
        if not self._waiting:
            return True
        for env in self._waiting.intersection(ids):
            if all(layer.ready(layer.objects[env]) for layer in self._layers):
                self._waiting.remove(env)
        return self._waiting.isdisjoint(ids)

    def settle(self) -> None:
        """Make the real objects whole, before anything looks at them."""
        for layer in self._layers:
            layer.settle()


def describe_path(env: Any) -> str:
    """How a worker would step envs like this one."""
    try:
        stack = Stack({0: env})
    except Unbatchable as reason:
        return f"It takes the plain path, one env at a time: {reason}."
    condition = f" where a worker has {stack.fewest} or more" if stack.fewest > 1 else ""
    return f'It is batched as "{stack.kind}"{condition}.'


def break_even(layers: list[Layer]) -> int:
    """How many envs a step must have to be no slower than on the plain path."""
    cost = _COST + sum(layer.cost for layer in layers)
    saving = sum(layer.saving - (_WATCHING if layer.watched else 0) for layer in layers)
    return math.ceil(cost / max(saving, 0.1))


@contextlib.contextmanager
def _looking_at(instance: Any) -> Iterator[None]:
    """An attribute may have been set to anything, and that must not end the worker."""
    try:
        yield
    except Unbatchable:
        raise
    except Exception as error:
        name = type(instance).__name__
        raise Unbatchable(f"{name} has attributes other than the usual ones ({error})") from error


def _chain(env: Any) -> list[Any]:
    """An env's objects, from the core up."""
    chain = [env]
    while isinstance(chain[0], gymnasium.Wrapper):
        chain.insert(0, chain[0].env)
    return chain


def _forms(chains: list[list[Any]]) -> list[Form]:
    source = functools.cache(source_of)  # Only for this look: a class may be patched afterwards.
    first = [_form(instance, source) for instance in chains[0]]
    classes = [*map(type, chains[0])]
    for chain in chains[1:]:
        if [*map(type, chain)] != classes or not all(map(_is_like, chain, first)):
            forms = [_form(instance, source) for instance in chain]
            if forms != first or type(chain[0]) is not classes[0]:
                odd = sorted(cls.__name__ for cls in {*map(type, chain)} ^ {*classes})
                name = odd[0] if odd else "A wrapper"
                raise Unbatchable(f"{name} is not the same in all of a worker's envs")
    return first


def _is_like(instance: Any, form: Form) -> bool:
    """A quick way to tell that an object has the form of another of its class."""
    names = vars(instance)
    return not form.users and form.methods.isdisjoint(names) and _CODE.isdisjoint(names)


def _form(instance: Any, source: Any) -> Form:
    cls = type(instance)
    classes = known.PACKAGES.get(cls.__module__.rpartition(".")[0], {})
    if cls.__name__ in classes:
        form, digests = classes[cls.__name__]
        found: Source = source(cls, "step")
        replaced = found.patched | found.methods.intersection(vars(instance))
        if replaced:
            problem = f"has had its {min(replaced)} replaced"
        elif found.digest not in digests.split():
            problem = f"has other code than its batched form matches (digest {found.digest})"
        elif not _has_known_statistics(instance, source):
            problem = "has running statistics of another kind"
        elif form is not None and issubclass(form, Formula) and not is_formula(instance.func):
            problem = "has a function of the user's"
        elif form is not None:
            return Form(form, found.methods)
        elif digest_of(instance.func) in known.FUNCTIONS.get(cls.__name__, {}):
            return Form(known.FUNCTIONS[cls.__name__][digest_of(instance.func)], found.methods)
        else:
            problem = "has had its func replaced"
    else:
        problem = "has no batched form"
    for base_name, (form, digests) in known.TRANSFORMS.items():
        base = getattr(gymnasium, base_name)
        kept = isinstance(instance, base) and cls.step is base.step and "step" not in vars(instance)
        if kept and digest_of(base.step) in digests.split():
            return Form(form, frozenset({"step"}), users=True)
    raise Unbatchable(f"{cls.__name__} {problem}")


def _has_known_statistics(wrapper: Any, source: Any) -> bool:
    for name in _STATISTICS.intersection(vars(wrapper)):
        statistics = getattr(wrapper, name)
        found = source(type(statistics), "update")
        if found.digest not in known.STATISTICS.split():
            return False
        if not found.methods.isdisjoint(vars(statistics)):
            return False
    return True
