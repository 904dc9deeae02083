"""Recognises custom wrappers that can do nothing to the env beneath but step it and reset it.

After any other code of the user's has run, all that the batched forms took from the envs is checked
again, which costs a tenth of a HalfCheetah's step. A *confined* wrapper needs no such check. Its
`step` and `reset` name only those two methods of `self.env`, data of its own, NumPy, `math`, and
functions that are confined too.
"""

import builtins
import functools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from types import FunctionType, ModuleType

import numpy as np
from gymnasium import Wrapper

from vecenv.bytecode import Access, accesses
from vecenv.slices.batched.forms import Part

_PLAIN = {type(None), bool, int, float, str, np.bool_, np.int64, np.float32, np.float64}
_LONGEST = 1000  # A longer list would take too long to go through after each call.
_BENEATH = (["env", "step"], ["env", "reset"])
_BUILTINS = {
    "abs", "all", "any", "bool", "dict", "enumerate", "float", "int", "isinstance", "len", "list",
    "max", "min", "range", "round", "sum", "tuple", "zip",
}  # fmt: skip


class Confinement:
    """Tells whether all the user's code in some envs lies in confined wrappers."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._lookups: dict[tuple[int, str], tuple[Mapping[str, object], str, object]] = {}
        """Each namespace and name that the code looks up, and the function or module there."""
        self._seen: set[tuple[FunctionType, int]] = set()
        self._namespace_of = functools.cache(vars)  # `vars` of a class is a new object each time.
        users = [part for part in parts if part.form.has_user_code]
        self._parts = parts if users else ()
        self._settings = _ids_of_settings(self._parts)
        self._code_is_confined = all(
            part.is_custom and self._is_confined(part.instance) for part in users
        )

    def holds(self) -> bool:
        """Ask again after each call into the envs, which may put anything in an attribute."""
        if not self._code_is_confined:
            return False
        self._settings = _ids_of_settings(self._parts)
        return all(
            (value := namespace.get(name)) is known or (known is None and self._is_own_data(value))
            for namespace, name, known in self._lookups.values()
        )

    def _is_own_data(self, value: object, depth: int = 0) -> bool:
        """Whether a value is numbers and text, through which no env can be read or changed."""
        if type(value) in _PLAIN:
            return True
        if type(value) is np.ndarray:
            while type(value.base) is np.ndarray:
                value = value.base
            # MuJoCo's arrays have another base. A batch's observations may lie in a bytearray.
            is_numbers = value.dtype.kind in "biuf" and isinstance(value.base, bytearray | None)
            return is_numbers and id(value) not in self._settings
        if type(value) is not tuple and type(value) is not list and type(value) is not deque:
            return False
        if len(value) > _LONGEST or (type(value) is list and id(value) in self._settings):
            return False
        return depth < 3 and all(self._is_own_data(item, depth + 1) for item in value)

    def _is_confined(self, wrapper: Wrapper) -> bool:
        hooks = ("__getattr__", "__getattribute__", "__setattr__")
        hooked = any(hook in vars(cls) for cls in type(wrapper).__mro__[:-1] for hook in hooks)
        return not hooked and all(
            self._allows_attribute(wrapper, name) for name in ("step", "reset")
        )

    def _look_up(self, namespace: Mapping[str, object], name: str) -> object:
        value = namespace.get(name)
        known = value if isinstance(value, FunctionType | ModuleType) else None
        self._lookups[id(namespace), name] = namespace, name, known
        return value

    def _allows_attribute(self, wrapper: Wrapper, name: str) -> bool:
        if not self._allows_value(self._look_up(vars(wrapper), name), None):
            return False
        for namespace in map(self._namespace_of, type(wrapper).__mro__):
            value = self._look_up(namespace, name)
            if name in namespace:
                return self._allows_value(value, wrapper)
        return True

    def _allows_value(self, value: object, owner: Wrapper | None) -> bool:
        """`owner` is the wrapper that a function would get as its first argument."""
        if type(value) is not FunctionType:
            return self._is_own_data(value)
        if (value, id(owner)) in self._seen:
            return True
        self._seen.add((value, id(owner)))
        code = value.__code__
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return (
            (owner is None or code.co_argcount > 0)
            and _PLAIN.issuperset(map(type, defaults))
            and all(self._allows_access(access, value, owner) for access in accesses(code))
        )

    def _allows_access(self, access: Access, function: FunctionType, owner: Wrapper | None) -> bool:
        name, *attributes = access.path
        if any(attribute.startswith("__") for attribute in attributes):
            return False
        if access.root == "self":
            if owner is None or (attributes in _BENEATH and not access.change):
                return True
            return bool(attributes) and self._allows_attribute(owner, attributes[0])
        if access.root != "global" or access.change:
            return False
        value = self._look_up(function.__globals__, name)
        if name in vars(builtins) and name not in function.__globals__:
            return name in _BUILTINS or name.endswith("Error")
        return value is np or value is math or self._allows_value(value, None)


def _ids_of_settings(parts: Sequence[Part]) -> set[int]:
    """The lists and arrays that batched forms may rely on, which a wrapper might also hold."""
    ids: set[int] = set()
    for instance, form in parts:
        own = vars(instance)
        space = own.get("_action_space", own.get("action_space"))
        ids.update(map(id, getattr(space, "__dict__", {}).values()))
        if form.base is not object:
            ids.update(map(id, own.values()), map(id, vars(form.base).values()))
    return ids
