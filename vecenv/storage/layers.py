"""Copies the state of an env and its wrappers, and puts it into another that was built alike."""

import os
from collections.abc import Callable, Collection
from typing import Any

from vecenv.storage import objects
from vecenv.storage.checkpoint import Chunks, Pickled
from vecenv.storage.parts import Parts, attributes_of, layers_of

_GENERATOR = ("_np_random", "_np_random_seed")


class _Bare:
    """An instance of a larger class has slots, or fields in C, which `vars` does not show."""


def identity(env: Any) -> list[str]:
    """Each layer's class, and those of its arguments that would be the same on any machine."""
    described = []
    for layer in layers_of(env):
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


def save(env: Any, chunks: Chunks, without: Collection[int] = ()) -> Pickled:
    """All layers but those at these depths. Raises if one cannot be copied."""
    layers = {depth: each for depth, each in enumerate(layers_of(env)) if depth not in without}
    own = {depth: _own_state(layer) for depth, layer in layers.items() if _saves_itself(layer)}
    copied = {depth: _attributes(layer) for depth, layer in layers.items() if depth not in own}
    parts = Parts(env, copied)
    natives = [(native, simulator.save_native(native)) for native, simulator in parts.natives]
    constants = [(each, vars(each)) for each in parts.constants if type(each) is not object]
    return objects.dump((own, copied, natives, constants), parts, chunks)


def prepare(env: Any, pickled: Pickled, chunks: Chunks) -> Callable[[], None]:
    """Read what `save` gave. Nothing changes until the returned function is called."""
    layers = layers_of(env)
    parts = Parts(env, [depth for depth, each in enumerate(layers) if not _saves_itself(each)])
    own, copied, natives, constants = objects.load(pickled, parts, chunks)
    simulators = {id(native): simulator for native, simulator in parts.natives}

    def restore() -> None:
        for native, state in natives:
            simulators[id(native)].load_native(native, state)
        for constant, attributes in constants:
            vars(constant).update(attributes)
        for depth, attributes in copied.items():
            live = vars(layers[depth])
            state = attributes_of(layers[depth])
            kept = {name: value for name, value in live.items() if name not in state}
            for name in state.keys() - attributes.keys():
                # A surface that the saved env had drawn on is left out, and may be None here.
                if live[name] is not None:
                    del live[name]
            live.update(attributes | kept)
        for depth, (state, generator) in reversed(own.items()):
            vars(layers[depth]).update(generator)
            layers[depth].load_state_dict(state)

    return restore


def obstacles(env: Any) -> dict[int, str]:
    """By depth, the layers that cannot be copied, and why."""
    found, layers = {}, layers_of(env)
    for depth, layer in enumerate(layers):
        try:
            save(env, {}, without=set(range(len(layers))) - {depth})
        except Exception as error:
            place = type(layer).__name__ + _culprit(env, depth)
            found[depth] = f"{place}: {type(error).__name__}: {error}"
    return found


def _culprit(env: Any, depth: int) -> str:
    layer = layers_of(env)[depth]
    if _saves_itself(layer):
        return ".state_dict()"
    place = ""
    try:
        parts = Parts(env, [depth])
        for name, value in attributes_of(layer).items():
            place = f".{name}"
            objects.dump(value, parts, {})
    except Exception:
        return place
    return ""


def _saves_itself(layer: Any) -> bool:
    """A torch module has these methods too, and they leave out its plain attributes."""
    methods = [getattr(type(layer), name, None) for name in ("state_dict", "load_state_dict")]
    return all(callable(each) and not each.__module__.startswith("torch.") for each in methods)


def _own_state(layer: Any) -> tuple[Any, dict[str, Any]]:
    return layer.state_dict(), {
        name: vars(layer)[name] for name in _GENERATOR if name in vars(layer)
    }


def _attributes(layer: Any) -> dict[str, Any]:
    if type(layer).__basicsize__ > _Bare.__basicsize__:
        raise TypeError("it has state in __slots__ or in a compiled base class")
    return attributes_of(layer)
