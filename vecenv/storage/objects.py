"""Pickles an env's attributes without the losses of an ordinary pickle.

An ordinary one drops all the state of an `EzPickle`, parts an array or a tensor from its views,
and makes twins of the script's classes, of the global generators and of shared memory.
"""

import copyreg
import functools
import io
import pickle
import sys
import types
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.utils import EzPickle

from vecenv.arrays import Span, bytes_of, dtype_of, owner_of, span_of, untyped
from vecenv.introspection import global_generators
from vecenv.pickling import Pickler
from vecenv.simulators import native_types, simulator_of
from vecenv.storage import memory, refilling
from vecenv.storage.attributes import fields_of, set_fields
from vecenv.storage.checkpoint import Chunks, Pickled, split
from vecenv.storage.memory import Blocks
from vecenv.storage.origin import LARGE_BYTES, Origin
from vecenv.storage.parts import Parts
from vecenv.storage.survey import Survey, function_key


def dump(
    value: object, layers: Sequence[Any], survey: Survey, origin: Origin, chunks: Chunks
) -> Pickled:
    """Pickle `value`, and then the contents of each refillable object that it leads to."""
    given = {k: each for k, ref in enumerate(origin.memory) if (each := ref()) is not None}
    spans = {k: bytes_of(each) for k, each in given.items()}
    large = {k: each for k, each in spans.items() if each is not None and each.size >= LARGE_BYTES}
    kind = _RefillingPickler if survey.refillable else _Pickler
    arguments = layers, survey, {*map(id, given.values())}
    pickler = kind(*arguments, None)
    pickler.dump_all(value)
    # Only a pickle meets every array, wherever it is held. So the first one is for finding them.
    if blocks := Blocks(pickler.arrays, pickler.storages, large.values()):
        pickler = kind(*arguments, blocks)
        pickler.dump_all(value)
    buffers = [each.raw() for each in pickler.buffers]
    indices = {span_of(each): k for k, each in large.items()}
    found = [indices.get(span_of(np.asarray(each))) for each in buffers]
    return Pickled(
        zlib.compress(pickler.file.getbuffer(), 1),
        [split(each, chunks) for each in buffers],
        tuple(k for k, each in enumerate(buffers) if each.readonly),
        tuple((k, index) for k, index in enumerate(found) if index is not None),
        tuple(survey.variables.changing),
        tuple(sorted(pickler.drawn_from)),
    )


class _Reduced(NamedTuple):
    """Is pickled as the result of `__reduce__` that it holds."""

    reduced: tuple


class _Pickler(Pickler):
    """Pickles references in place of the parts of an env that a load keeps.

    Args:
        given: The ids of the arrays that the env was built with.
        blocks: The groups of overlapping arrays, or None in the first pass, which finds the arrays.
    """

    def __init__(
        self, layers: Sequence[Any], survey: Survey, given: set[int], blocks: Blocks | None
    ) -> None:
        self.file = io.BytesIO()
        self.buffers: list[pickle.PickleBuffer] = []
        self.arrays: list[np.ndarray] = []
        self.storages: list[np.ndarray] = []
        self.drawn_from = set(survey.variables.drawn_from)
        super().__init__(self.file, 5, functools.partial(_stays_in_band, self.buffers))
        self._survey, self._given, self._blocks = survey, given, blocks
        self._depths = {id(layer): depth for depth, layer in enumerate(layers)}
        self._globals = {id(each): name for name, each in global_generators().items()}
        self._natives = tuple(native_types())
        self._open: set[int] = set()

    def dump_all(self, value: object) -> None:
        self.dump(value)

    def reducer_override(self, value: Any) -> Any:
        paths, cls = self._survey.paths, type(value)
        if id(value) in self._depths:
            return Parts.layer, (self._depths[id(value)],)
        if isinstance(value, self._natives):
            simulator = simulator_of(cls)
            state, held = simulator.save_native(value), simulator.held_by(value)
            return Parts.native, (paths.get(id(value), []), cls, state, held)
        if isinstance(value, np.ndarray):
            return self._reduce_array(value)
        if id(value) in paths:
            return self._reduce_part(value)
        if id(value) in self._globals:
            self.drawn_from.add(self._globals[id(value)])
            return _global_generator, (self._globals[id(value)],)
        if (reduced := _quick_to_load(value)) is not None:
            return reduced
        if cls is _Reduced:
            return value.reduced
        if cls is object or isinstance(value, io.TextIOWrapper):
            raise pickle.PicklingError(f"a copy of {value!r} would not be the same object")
        if isinstance(value, EzPickle):
            return object.__new__, (cls,), fields_of(value), None, None, _fill
        if (reduced := self._reduce_for_torch(value)) is not NotImplemented:
            return reduced
        is_method = callable(value) and not isinstance(value, type | types.MethodType)
        if is_method and id(owner := getattr(value, "__self__", None)) in paths:
            return getattr, (owner, value.__name__)
        return self._reduce_code(value)

    def _reduce_code(self, value: Any) -> Any:
        """Refer to the new run's class or function in place of one that would go by value."""
        reduced = super().reducer_override(value)
        if not (isinstance(reduced, tuple) and len(reduced) == 6):
            return reduced
        if isinstance(value, type):  # Only a class or a function that goes by value has six items.
            return Parts.find_class, (value.__bases__[0], value.__module__, value.__name__)
        if id(value) in self._open:  # It refers to itself.
            return reduced
        self._open.add(id(value))
        return Parts.rebind, (function_key(value), sys.version_info[:2], _Reduced(reduced))

    def _reduce_part(self, part: object) -> Any:
        """A tensor that has become a view of shared memory is rebuilt from its storage."""
        if type(part).__module__ == "torch" and id(part) not in self._given:
            held = bytes_of(part)
            if held is not None and self._anchor_of(held, part):
                return NotImplemented
        return Parts.find, (self._survey.paths[id(part)],)

    def _reduce_array(self, array: np.ndarray) -> Any:
        paths = self._survey.paths.get(id(array))
        is_found_again = paths and id(array) in self._given
        if array.size and not is_found_again and (anchor := self._anchor_of(array, array)):
            return memory.reduce_to_view(array, *anchor)
        if paths:
            return Parts.find, (paths,)
        if not array.size:
            return NotImplemented
        self.arrays.append(array)
        if self._blocks and (block := self._blocks.holding(span_of(array))):
            return memory.reduce_to_view(array, block, block.span.start)
        return _quick_to_load(array) or NotImplemented

    def _reduce_for_torch(self, value: object) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None:
            return _with_gradient, (_Reduced(value.__reduce_ex__(5)), value.grad)
        if not (torch and type(value) in (torch.TypedStorage, torch.UntypedStorage)):
            return NotImplemented
        raw, dtype = untyped(value), dtype_of(value)
        if (held := bytes_of(raw)) is None:
            return NotImplemented
        if anchor := self._anchor_of(held, raw):
            return memory.reduce_to_storage(held, *anchor, dtype)
        self.storages.append(held)
        span = span_of(held)
        block = (self._blocks and self._blocks.holding(span)) or memory.Block(span, [held], True)
        return memory.reduce_to_storage(held, block, block.span.start, dtype)

    def _anchor_of(self, array: np.ndarray, viewer: object) -> tuple[object, int] | None:
        """The part that a load keeps and in whose memory the array lies, and its address."""
        span, owner = span_of(array), owner_of(array)
        if type(owner) is bytearray and id(owner) in self._survey.seen:
            return owner, span_of(np.frombuffer(owner, np.uint8)).start
        anchors = self._kept_memory
        if not isinstance(owner, np.ndarray | bytes | bytearray):
            anchors = anchors + self._native_memory
        for anchor, own in anchors:
            if own.start <= span.start and span.stop <= own.stop:
                return None if anchor is viewer else (anchor, own.start)
        return None

    @functools.cached_property
    def _kept_memory(self) -> list[tuple[object, Span]]:
        """The memory that a load keeps: widest first, and of equals what the env was given."""
        survey = self._survey
        parts = [*survey.outside, *survey.refillable.values()]
        held = [(part, bytes_of(part)) for part in parts]
        spans = [(part, span_of(each)) for part, each in held if each is not None]

        def rank(anchor: tuple[object, Span]) -> tuple[int, bool]:
            part, (start, stop) = anchor
            is_view = isinstance(part, np.ndarray) or type(part).__module__ == "torch"
            return start - stop, is_view and id(part) not in self._given

        return sorted(spans, key=rank)

    @functools.cached_property
    def _native_memory(self) -> list[tuple[object, Span]]:
        return [
            (_Reduced((getattr, (native, name))), span_of(field))
            for native in self._survey.natives
            for name, field in simulator_of(type(native)).arrays_of(native).items()
        ]


class _RefillingPickler(_Pickler):
    """A pickler that refers to shared lists and dicts, by the slow `persistent_id` hook."""

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        return {id(value): path for path, value in self._survey.refillable.items()}

    def persistent_id(self, value: object) -> object:
        path = self._paths.get(id(value))
        if path is None:
            return None
        if path not in self._met:
            self._met.add(path)
            self._unsaved.append(value)
        return path, refilling.form_of(value)

    def dump_all(self, value: object) -> None:
        self._met: set[str] = set()
        self._unsaved: list[object] = []
        self.dump(value)
        for each in self._unsaved:  # It grows meanwhile.
            self.dump((self._paths[id(each)], each, refilling.contents_of(each)))


def _quick_to_load(value: Any) -> tuple | None:
    """A reduction that loads faster than NumPy's own, for when one state goes to many envs."""
    cls = type(value)
    if cls is np.ndarray and value.flags.c_contiguous and value.dtype.kind in "biuf":
        return cls, (value.shape, value.dtype, pickle.PickleBuffer(value))
    if isinstance(value, np.dtype) and value.isbuiltin == 1 and value.kind in "biuf":
        return np.dtype, (value.str,)
    if cls is np.random.Generator:
        return cls, (value.bit_generator,)
    if cls is np.random.PCG64:
        return cls, (_NO_SEED,), value.__reduce__()[2]
    if cls is np.random.SeedSequence and len(reduced := value.__reduce__()) == 3:
        return copyreg.__newobj__, (cls,), reduced[2]  # type: ignore[attr-defined]
    return None


def _stays_in_band(buffers: list[pickle.PickleBuffer], buffer: pickle.PickleBuffer) -> bool:
    if buffer.raw().nbytes < LARGE_BYTES:
        return True
    buffers.append(buffer)
    return False


# Checkpoints name what follows.


class _NoSeed(np.random.bit_generator.ISeedSequence):
    """A seed that costs nothing, for a bit generator that is about to be given its state."""

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.zeros(n_words, dtype)


_NO_SEED = _NoSeed()


def _fill(instance: object, attributes: dict[str, Any]) -> None:
    set_fields(instance, attributes)


def _global_generator(name: str) -> object:
    return global_generators()[name]


def _with_gradient(tensor: Any, gradient: object) -> object:
    tensor.grad = gradient
    return tensor


def _view(root: np.ndarray, offset: int, *layout: Any) -> np.ndarray:
    """Rebuild a view. Only checkpoints of version 1 name this function, or `_view_of_field`."""
    return memory._view(np.ndarray, root, offset, *layout, {})


def _view_of_field(native: object, name: str, *place: Any) -> np.ndarray:
    return _view(getattr(native, name), *place)
