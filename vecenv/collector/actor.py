"""A policy with its `params`: how the two are checked, and copied for a rollout."""

import contextlib
import enum
import functools
import io
import pickle
import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from vecenv.collector.nests import leaves, name_of
from vecenv.pickling import Pickler, singleton_name

Structure = dict[str, str]
"""The dtype and shape of each array in `params`, or what else is there, by its name."""

_NUMPY_GENERATORS = np.random.Generator, np.random.RandomState
_find_submodules = cloudpickle.cloudpickle._find_imported_submodules


class Actor(NamedTuple):
    policy: Callable[..., Any]
    params: Any
    initial_state: Any
    """One env's recurrent state at the start of an episode, or None if the policy has none."""

    def packed(self) -> bytes:
        """A copy as of now, with all its tensors on the CPU."""
        file = io.BytesIO()
        pickler = _Pickler(file)
        try:
            with _remembering_submodules():
                pickler.dump((self, pickler.generators))  # The list is full once it is reached.
        except Exception as error:
            raise TypeError(
                f"The policy and its params cannot be pickled: {error}. Leave that object out of "
                'them and of what the policy refers to, or pass policy_in="caller".'
            ) from error
        return file.getvalue()


def unpacked(packed: bytes, seed: np.random.SeedSequence) -> Actor:
    """The copy that `Actor.packed` made, with new seeds for the random generators that it holds.

    They would otherwise give the same numbers in every worker, and in every rollout.
    """
    actor, generators = pickle.loads(packed)
    for generator, own in zip(generators, seed.spawn(len(generators)), strict=True):
        if isinstance(generator, _NUMPY_GENERATORS):
            bits = generator._bit_generator  # type: ignore[union-attr]
            bits.state = type(bits)(own).state
        else:
            reseed = getattr(generator, "manual_seed", generator.seed)
            reseed(own.generate_state(1).item())
    return actor


class _Pickler(Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.generators: list[object] = []
        self._torch = torch = sys.modules.get("torch")
        self._generator_types = (*_NUMPY_GENERATORS, random.Random)
        self._generator_types += (torch.Generator,) if torch else ()  # type: ignore[assignment]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is OrderedDict:  # Each layer of a module has a dozen.
            return NotImplemented
        if torch := self._torch:
            if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
                return self._reduce_tensor(value, torch)
            if type(value) is torch.device:
                return torch.device, ("cpu",)
        if isinstance(value, self._generator_types) and not singleton_name(value):
            self.generators.append(value)
        if isinstance(value, type) and not issubclass(value, BaseException | enum.Enum):
            return self._reduce_class(value)
        return super().reducer_override(value)

    def _reduce_class(self, cls: type) -> Any:
        """A class of the script's arrives as a new one, whose methods see the present globals."""
        reduced = cloudpickle.Pickler.reducer_override(self, cls)
        if reduced is NotImplemented or len(reduced) == 2:  # It travels by name.
            return super().reducer_override(cls)
        make, (*arguments, _identity, extra), *rest = reduced
        return make, (*arguments, None, extra), *rest

    @staticmethod
    def _reduce_tensor(tensor: Any, torch: Any) -> Any:
        """Through NumPy, in a tenth of the time of torch's own way, and with no gradient."""
        if tensor.is_quantized:
            return NotImplemented
        values = tensor.detach().cpu().resolve_conj().resolve_neg()
        data = values.contiguous().as_strided([values.numel()], [1]).view(torch.uint8).numpy()
        # The order in memory decides the order of sums, and so the last bits of a result.
        strides = None if values.is_contiguous() else torch.empty_like(values).stride()
        form = values.dtype, tuple(values.shape), strides
        is_parameter = type(tensor) is torch.nn.Parameter
        return _tensor, (data, *form, is_parameter, tensor.requires_grad), vars(tensor) or None


@contextlib.contextmanager
def _remembering_submodules() -> Iterator[None]:
    """Spare cloudpickle its search of all modules for each function: a millisecond beside torch."""

    def find(code: CodeType, values: Iterable[object]) -> list[ModuleType]:
        modules = tuple(value for value in values if isinstance(value, ModuleType))
        return _submodules(code, modules, len(sys.modules))

    try:
        cloudpickle.cloudpickle._find_imported_submodules = find
        yield
    finally:
        cloudpickle.cloudpickle._find_imported_submodules = _find_submodules


@functools.lru_cache(256)
def _submodules(code: CodeType, modules: tuple[ModuleType, ...], _loaded: int) -> list[ModuleType]:
    return _find_submodules(code, modules)


def _tensor(
    data: np.ndarray,
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    is_parameter: bool,
    requires_grad: bool,
) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).numpy()[:] = data
    if strides is not None:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu").copy_(tensor)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def structure_of(params: object) -> Structure:
    """What must stay the same from one call of `collect` to the next."""
    structure, module = {}, getattr(sys.modules.get("torch.nn"), "Module", ())
    for path, leaf in leaves(params, ("params",)):
        name = name_of(path)
        if isinstance(leaf, module):
            for key, tensor in (*leaf.named_parameters(), *leaf.named_buffers()):
                structure[f"{name}.{key}"] = _described(tensor)
        structure[name] = _described(leaf)
    return structure


def _described(value: object) -> str:
    if getattr(value, "ndim", 0) and hasattr(value, "dtype"):
        return f"{value.dtype} of shape {tuple(value.shape)}"  # type: ignore[attr-defined]
    return "a single value"


def require_structure(first: Structure, found: Structure) -> None:
    """Raise `ValueError`, with the first difference, unless the two are equal."""
    for name in first | found if first != found else ():
        if first.get(name) != found.get(name):
            raise ValueError(
                f"params must keep their structure. In the first call of collect(), {name} was "
                f"{first.get(name, 'absent')}, and now it is {found.get(name, 'absent')}. "
                "Nothing was changed."
            )
