"""Copies the state of an env and its wrappers, and puts it into another that was built alike.

The same code serves the wrappers of a vector env, whose last layer, the vector env, is left out.
"""

import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

from vecenv.storage import objects, refilling, variables
from vecenv.storage.attributes import (
    NOT_STATE,
    attributes_of,
    delete_field,
    fields_of,
    has_compiled_fields,
    left_out,
    saves_itself,
    set_fields,
    slots_of,
)
from vecenv.storage.checkpoint import Chunks, Pickled
from vecenv.storage.origin import Origin
from vecenv.storage.parts import Parts
from vecenv.storage.paths import relocate
from vecenv.storage.reading import Reader
from vecenv.storage.survey import Survey

_GENERATOR = ("_np_random", "_np_random_seed")


def identity(layers: Sequence[Any]) -> list[str]:
    """Each layer's class, and those of its arguments that would be the same on any machine."""
    described = []
    for layer in layers:
        own = getattr(layer, "__dict__", {})
        given: dict[Any, Any] = dict(enumerate(own.get("_ezpickle_args", ())))
        given |= getattr(own.get("spec"), "kwargs", {}) | own.get("_ezpickle_kwargs", {})
        given |= own.get("_saved_kwargs", {})
        shown = [
            f"{name}={value!r}"
            for name, value in given.items()
            if type(value) in (bool, int, float, str)
            and os.sep not in str(value)
            and name != "render_mode"
        ]
        name = getattr(own.get("spec"), "id", type(layer).__name__)
        described.append(f"{name}({', '.join(sorted(shown))})")
    return described


def difference(own: list[str], saved: list[str]) -> str:
    """How two results of `identity` differ, in words."""
    extras = [
        [each for each in one if each not in other] for one, other in [(own, saved), (saved, own)]
    ]
    ours, theirs = (
        ", ".join(each) or "no wrapper" for each in (extras if any(extras) else (own, saved))
    )
    return f"it has {ours} where the saved one had {theirs}"


def save(
    layers: Sequence[Any], origin: Origin, chunks: Chunks, without: Collection[int] = ()
) -> Pickled:
    """Copy all layers but those at the depths in `without`. Raises if a layer cannot be copied."""
    chosen = {depth: layer for depth, layer in enumerate(layers) if depth not in without}
    own = {depth: _own_state(each) for depth, each in chosen.items() if saves_itself(type(each))}
    copied = {depth: _attributes(layer) for depth, layer in chosen.items() if depth not in own}
    survey = Survey(layers, copied, origin)
    state = {
        "own": own,
        "copied": copied,
        "natives": survey.natives,  # Pickling one is what saves its state.
        "constants": [(each, vars(each)) for each in survey.constants if type(each) is not object],
        "variables": {path: each.get() for path, each in survey.variables.changing.items()},
        "paths": origin.paths,
    }
    return objects.dump(state, layers, survey, origin, chunks)


def save_what_can_be(
    layers: Sequence[Any], origin: Origin, chunks: Chunks
) -> tuple[Pickled, str | None]:
    """A copy of the layers that can be copied, and the reason if any layer cannot."""
    try:
        return save(layers, origin, chunks), None
    except Exception:
        found = obstacles(layers, origin)
        copied = save(layers, origin, chunks, without=found)
        return copied, f"it cannot be copied ({next(iter(found.values()), '')})"


def prepare(
    layers: Sequence[Any],
    origin: Origin,
    pickled: Pickled,
    reader: Reader,
    with_variables: bool = True,
    models: dict[int, object] | None = None,
) -> Callable[[], None]:
    """Read what `save` gave, and return a function that puts it into the layers.

    Args:
        with_variables: Whether to load the variables of modules and classes too.
        models: By id, the env's models that are known to hold a state still. Those that hold the
            right one are not compared again, and the others are entered here once loaded.
    """
    known = {} if models is None else models
    parts = Parts(layers, origin, reader.decode, pickled.variables)
    state, *refills = reader.load(pickled, parts, origin)
    if isinstance(state, tuple):
        state = _from_version_1(parts, *state)
    if not with_variables:
        state["variables"] = {}
        refills = [each for each in refills if not each[0].startswith(pickled.variables)]
    assignments = [
        (parts.survey.variables.changing.get(path) or variables.find(path), value)
        for path, value in state["variables"].items()
    ]

    def restore() -> None:
        for simulator, native, decoded, held in parts.natives:
            if not simulator.is_model(decoded):
                simulator.load_native(native, decoded, held)
            elif known.get(id(native)) != (native, decoded):
                simulator.load_native(native, decoded, held)
                known[id(native)] = native, decoded
        for _, target, contents in refills:
            refilling.fill(target, contents)
        for variable, value in assignments:
            variable.set(value)
        for constant, attributes in state["constants"]:
            vars(constant).update(attributes)
        if state["paths"] != origin.paths:
            relocate(state["copied"], layers, state["paths"], origin.paths)
        for depth, attributes in state["copied"].items():
            _replace_attributes(layers[depth], attributes)
        for depth, (own, generator) in reversed(state["own"].items()):
            vars(layers[depth]).update(generator)
            layers[depth].load_state_dict(own)

    return restore


def _from_version_1(
    parts: Parts, own: dict, copied: dict, natives: list[tuple[Any, Any]], constants: list
) -> dict[str, Any]:
    for native, saved in natives:
        parts.adopt(native, saved)
    return {"own": own, "copied": copied, "constants": constants, "variables": {}, "paths": {}}


def _replace_attributes(layer: object, attributes: dict[str, Any]) -> None:
    """Give a layer these attributes, and delete the rest of its state.

    A surface that the saved env had drawn on is left out, and may be None here.
    """
    live = fields_of(layer) if slots_of(type(layer)) else getattr(layer, "__dict__", {})
    if lacking := live.keys() - attributes.keys() - NOT_STATE:
        for name in lacking - left_out(layer):
            if live[name] is not None:
                delete_field(layer, name)
    set_fields(layer, attributes)


def obstacles(
    layers: Sequence[Any], origin: Origin, without: Collection[int] = ()
) -> dict[int, str]:
    """By depth, the layers that cannot be copied, and why."""
    found, depths = {}, range(len(layers))
    for depth in (depth for depth in depths if depth not in without):
        try:
            save(layers, origin, {}, without={*depths} - {depth})
        except Exception as error:
            place = type(layers[depth]).__name__ + _culprit(layers, origin, depth)
            found[depth] = f"{place}: {type(error).__name__}: {error}"
    return found


def _culprit(layers: Sequence[Any], origin: Origin, depth: int) -> str:
    """The attribute or variable of a layer that cannot be pickled, as the end of its name."""
    if saves_itself(type(layers[depth])):
        return ".state_dict()"
    place = ""
    try:
        survey = Survey(layers, [depth], origin)
        held = {f".{name}": value for name, value in attributes_of(layers[depth]).items()}
        held |= {f" uses {path}": each.get() for path, each in survey.variables.changing.items()}
        for place, value in held.items():  # noqa: B007
            objects.dump(value, layers, survey, origin, {})
    except Exception:
        return place
    return ""


def _own_state(layer: Any) -> tuple[Any, dict[str, Any]]:
    """The state of a layer that has its own `state_dict`, and that layer's generator."""
    return layer.state_dict(), {
        name: vars(layer)[name] for name in _GENERATOR if name in vars(layer)
    }


def _attributes(layer: object) -> dict[str, Any]:
    if has_compiled_fields(type(layer)):
        raise TypeError("it has state in a compiled base class")
    return attributes_of(layer)
