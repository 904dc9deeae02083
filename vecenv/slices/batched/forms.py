"""Decides which batched form, if any, may stand in for an env or a wrapper."""

import functools
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any, Generic, NamedTuple

from gymnasium import Env, Wrapper

from vecenv.slices.batched import known
from vecenv.slices.batched.layer import Layer
from vecenv.slices.batched.sources import Source, digest_of, source_of
from vecenv.slices.batched.watch import Watch
from vecenv.slices.batched.wrappers.custom import Custom
from vecenv.slices.batched.wrappers.formulas import Formula, is_formula

_STATISTICS = ("obs_rms", "return_rms")
_ACCESSORS = {"__getattribute__", "__setattr__"}


class Form(NamedTuple):
    """How one env or wrapper is stepped in a batch."""

    layer: type[Layer]
    """The batched form, or `Custom` if only the object's own code will do."""
    base: type = object
    """The known class that the object's class is, or inherits from."""
    methods: frozenset[str] = frozenset()
    """The names of the known class's methods."""
    has_user_code: bool = True
    """Whether the object has code of the user's, if only in a `reset`."""
    problem: str = ""
    """Why the layer is `Custom`."""


class Part(NamedTuple):
    """An env, or one of its wrappers."""

    instance: Any
    form: Form

    @property
    def is_custom(self) -> bool:
        return self.form.layer is Custom


class Recogniser:
    """Finds the forms of envs. Use a new one each time: a class may have been patched since."""

    def __init__(self) -> None:
        self._sources: dict[tuple[type, str], Source] = {}
        self.news: list[str] = []
        """For each known class whose code a release has changed, a sentence that says so."""
        self._classes: dict[type, Form] = {}
        self._digest = functools.cache(digest_of)

    def chain(self, env: Env) -> list[Part]:
        """An env's objects, from the core up."""
        return [Part(instance, self._form(instance)) for instance in _objects_of(env)]

    def watch_code(self, watch: Watch) -> None:
        """Watch the code that the batched forms stand in for."""
        classes = {cls for cls, form in self._classes.items() if form.layer is not Custom}
        classes |= {cls for cls, _ in self._sources}
        for each in {base for cls in classes for base in cls.__mro__} - {object, Generic}:
            watch.add_class(each)
        for module, name in {each for source in self._sources.values() for each in source.helpers}:
            watch.get(module, name)

    def _source(self, cls: type, method: str) -> Source:
        if (cls, method) not in self._sources:
            self._sources[cls, method] = source_of(cls, method)
        return self._sources[cls, method]

    def _form(self, instance: Any) -> Form:
        cls = type(instance)
        if cls not in self._classes:
            self._classes[cls] = self._form_of_class(cls)
        form = self._classes[cls]
        if form.layer is Custom:
            return form
        attributes = vars(instance)
        if not form.methods.isdisjoint(attributes):
            if replaced := self._sources[form.base, "step"].run.intersection(attributes):
                return _custom(f"has had its {min(replaced)} replaced")
            form = form._replace(has_user_code=True)
        for name in _STATISTICS:
            if name in attributes and not self._are_known_statistics(attributes[name]):
                return _custom("has running statistics of another kind")
        if functions := known.FUNCTIONS.get(form.base.__name__):
            layer = functions.get(self._digest(instance.func))
            return form._replace(layer=layer) if layer else _custom("has had its func replaced")
        if issubclass(form.layer, Formula) and not is_formula(instance.func):
            return _custom("has a function of the user's")
        return form

    def _form_of_class(self, cls: type) -> Form:
        base, (layer, digests) = _known_base(cls)
        if base is object:
            return _custom("has no batched form")
        source = self._source(base, "step")
        added = {
            name: item
            for each in cls.__mro__
            if each not in base.__mro__
            for name, item in vars(each).items()
        }
        code = {name for name, item in added.items() if hasattr(type(item), "__get__")}
        properties = {name for name in code if type(added[name]) is not FunctionType}
        if own := (source.run | _ACCESSORS).intersection(added) | (properties & source.named):
            return _custom(f"has its own {min(own)}")
        if replaced := source.patched & source.run:
            return _custom(f"has had its {min(replaced)} replaced")
        if source.digest not in digests.split():
            package = base.__module__.partition(".")[0]
            release = f"{package} {getattr(sys.modules[package], '__version__', '')}".strip()
            self.news.append(f"{base.__name__}.step of {release} is not code that vecenv knows")
            return _custom(f"has other code than its batched form matches (digest {source.digest})")
        has_user_code = bool(source.patched or code - {"__init__", "__dict__", "__weakref__"})
        return Form(layer or Layer, base, source.methods, has_user_code)

    def _are_known_statistics(self, statistics: object) -> bool:
        source = self._source(type(statistics), "update")
        unpatched = source.methods.isdisjoint(vars(statistics))
        return unpatched and source.digest in known.STATISTICS.split()


def possible_layers(env: Env) -> list[list[type[Layer]]]:
    """For each of an env's objects from the core up, the layers that its class might get.

    This reads no source file, which takes a worker some megabytes.
    """
    found: list[list[type[Layer]]] = []
    for instance in _objects_of(env):
        base, entry = _known_base(type(instance))
        by_function = known.FUNCTIONS.get(base.__name__, {})
        found.append([entry.form] if entry.form else [*by_function.values()])
    return found


def structure(part: Part, watch: Watch) -> Iterator[object]:
    """Read the facts that decided an object's form, and which object lies beneath it."""
    instance, form = part
    if isinstance(instance, Wrapper):
        yield id(watch.get(instance, "env"))
    if part.is_custom:
        return
    attributes = watch.attributes(instance)
    yield type(instance)
    yield from sorted(form.methods.intersection(attributes))
    if not isinstance(instance, Wrapper):
        yield watch.get(instance, "render_mode") == "human"
    if "func" in attributes:
        yield getattr(watch.get(instance, "func"), "__code__", None)
    for name in _STATISTICS:
        if name in attributes:
            statistics = watch.get(instance, name)
            yield type(statistics), "update" in watch.attributes(statistics)


def _custom(problem: str) -> Form:
    return Form(Custom, problem=problem)


def _objects_of(env: Env) -> list[Env]:
    """An env and its wrappers, from the core up."""
    return [*_objects_of(env.env), env] if isinstance(env, Wrapper) else [env]


def _known_base(cls: type) -> tuple[type, known.Known]:
    """The nearest base class that has a batched form, or `object`."""
    for base in cls.__mro__:
        classes = known.PACKAGES.get(str(base.__module__).rpartition(".")[0], {})
        if base.__name__ in classes:
            return base, classes[base.__name__]
    return object, known.Known(None, "")
