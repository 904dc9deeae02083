"""`Transform*` wrappers whose function is a formula, such as `lambda x: np.clip(x, -10, 10)`.

A formula gives each element the same result in a batch as alone, and can see and change nothing
else. That is read from its instructions: the function is never called to find out.
"""

import dis
import functools
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from numpy import ndarray

from vecenv.slices.batched.batch import Column, stacked
from vecenv.slices.batched.watch import Watch
from vecenv.slices.batched.wrappers.transforms import (
    ActionTransform,
    ObservationTransform,
    RewardTransform,
    Transform,
)

# Only what is correctly rounded: NumPy's other functions may differ between their loops.
_FUNCTIONS = {"clip", "abs", "sign"}
_OPERATORS = {"+", "-", "*", "/"}
# Of all the versions of Python. One that is missing only makes a function run per env.
_HARMLESS = {
    "RESUME", "COPY_FREE_VARS", "PUSH_NULL", "RETURN_VALUE", "LOAD_FAST", "LOAD_FAST_BORROW",
    "LOAD_DEREF", "LOAD_SMALL_INT", "LOAD_GLOBAL", "PRECALL", "CALL", "CALL_METHOD",
    "UNARY_NEGATIVE", "BINARY_ADD", "BINARY_SUBTRACT", "BINARY_MULTIPLY", "BINARY_TRUE_DIVIDE",
}  # fmt: skip


def is_formula(function: object) -> bool:
    """Whether a function uses only one argument, Python's numbers, arithmetic and `_FUNCTIONS`."""
    if type(function) is not FunctionType:
        return False
    modules = _modules_used(function.__code__)
    return (
        modules is not None
        and all(function.__globals__.get(name) is np for name in modules)
        and all(type(cell.cell_contents) in (int, float) for cell in function.__closure__ or ())
    )


@functools.lru_cache(256)
def _modules_used(code: CodeType) -> list[str] | None:
    """The global names in a formula, which must all be NumPy, or None if it is no formula."""
    if code.co_varnames[1:] or code.co_argcount != 1:
        return None
    modules, previous = [], ""
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname, instruction.argval
        if previous == "LOAD_GLOBAL":
            allowed = name in ("LOAD_ATTR", "LOAD_METHOD") and value in _FUNCTIONS
        elif name == "LOAD_CONST":
            allowed = value is None or type(value) in (int, float)
        elif name == "BINARY_OP":
            allowed = instruction.argrepr in _OPERATORS
        else:
            allowed = name in _HARMLESS
        if not allowed:
            return None
        if name == "LOAD_GLOBAL":
            modules.append(value)
        previous = name
    return modules


class Formula(Transform):
    saving, cost = 1.5, 3.0

    def settings(self, instance: Any, watch: Watch) -> tuple:
        numbers, function = watch.enclosed(instance.func), instance.func
        if not is_formula(function):
            return (function,)
        code = function.__code__
        return code.co_code, code.co_names, repr(code.co_consts), *numbers

    def together(self, ids: Sequence[int], column: Column) -> Column | None:
        values = stacked(column)
        if values is None or (values.ndim == 1 and values.dtype != np.float64):
            return None
        result = self.first.func(values)
        if result is values:  # Each env's own array goes on, which a wrapper beneath may reuse.
            return column
        return result if type(result) is ndarray and result.shape == values.shape else None


class ActionFormula(Formula, ActionTransform):
    pass


class ObservationFormula(Formula, ObservationTransform):
    pass


class RewardFormula(Formula, RewardTransform):
    pass
