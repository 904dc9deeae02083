"""Notices when other code has changed what the batched forms took from the real objects."""

from collections.abc import Callable, Iterable, Sequence
from operator import is_
from types import FunctionType
from typing import Any

from gymnasium import Wrapper
from numpy import ndarray


class Watch:
    """Reads values, and can tell later whether reading them again would give the same.

    That may be asked in each step, so the answer takes no Python for each value.
    """

    def __init__(self) -> None:
        self._holders: list[object] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._homes: list[Any] = []
        self._keys: list[str] = []
        self._parts: list[object] = []
        self._contents: list[object] = []
        self._copies: list[object] = []
        self._instances: list[object] = []
        self._classes: list[type] = []
        self._dicts: list[dict[str, Any]] = []
        self._sizes: list[int] = []

    def get(self, holder: object, name: str) -> Any:
        """An attribute. A list's or a dict's items are watched too, and it is given as a copy."""
        value, home = getattr(holder, name), getattr(holder, "__dict__", None)
        own = type(home) is dict and home.get(name, self) is value
        equality: object = type(value).__eq__
        if own and (value is None or equality is object.__eq__):
            # What equals only itself can be looked up and compared in half the time.
            self._homes.append(home)
            self._keys.append(name)
            self._parts.append(value)
            return value
        self._holders.append(holder)
        self._names.append(name)
        self._values.append(value)
        if type(value) is list or type(value) is dict:
            self._contents.append(value)
            self._copies.append(value := value.copy())
        return value

    def space(self, env: Any, name: str) -> Any:
        """A space, from the wrapper or env that has it: the wrappers' properties are slow."""
        while getattr(type(env), name, None) is getattr(Wrapper, name):
            if (space := self.get(env, f"_{name}")) is not None:
                return space
            env = env.env  # The stack watches that.
        return self.get(env, name)

    def enclosed(self, function: FunctionType) -> list[Any]:
        """The variables of a closure. Gymnasium's wrappers keep their arguments only there."""
        return [self.get(cell, "cell_contents") for cell in function.__closure__ or ()]

    def numbers(self, array: ndarray) -> tuple[str, tuple[int, ...], bytes]:
        """An array's contents, in a form that can be compared."""
        self._contents.append(array.data)
        self._copies.append(array.copy().data)
        return array.dtype.char, array.shape, array.tobytes()

    def attributes(self, instance: object) -> dict[str, Any]:
        """`vars(instance)`. Watches the class, and for new attributes, which may hide methods."""
        self._instances.append(instance)
        self._classes.append(type(instance))
        self._dicts.append(vars(instance))
        self._sizes.append(len(vars(instance)))
        return vars(instance)

    def add_class(self, cls: type) -> None:
        self._contents.append(vars(cls))
        self._copies.append(dict(vars(cls)))

    def intact(self) -> bool:
        """Whether everything that was read is still the same."""
        try:
            return (
                all(map(is_, map(getattr, self._holders, self._names), self._values))
                and [*map(dict.get, self._homes, self._keys)] == self._parts
                and self._contents == self._copies
                and [*map(len, self._dicts)] == self._sizes
                and [*map(type, self._instances)] == self._classes
            )
        except Exception:  # An attribute is gone, or was set to what cannot be compared.
            return False


Reader = Callable[[int, Watch], tuple]
"""Describes the env with this index, and reads all that it needs through the watch."""


class Watcher:
    """What the layers of one stack know about other code that can reach the envs."""

    def __init__(self, always: bool) -> None:
        self.always = always
        """Whether other code may run within or between any steps, and not only in a call."""
        self.turn = 0
        """Goes up whenever other code has run. A check holds until then."""
        self.outdated = False
        """Whether something has changed, so that the stack must be built again."""
        self.code = Watch()
        """Watches the classes and functions that the batched forms stand in for."""


class Snapshot:
    """Describes some objects of each env, as they were when the stack was built."""

    def __init__(self, envs: Iterable[int], watcher: Watcher) -> None:
        self.watcher = watcher
        self.broken = False
        self._readers: list[Reader] = []
        self._values: dict[int, list[tuple]] = {env: [] for env in envs}
        self._all = Watch()
        self._each: dict[int, Watch] = {}
        """A watch for each env, so that a step of a few envs need not check all."""
        self._checked_in = -1

    def add(self, read: Reader) -> list[tuple]:
        """Add a reader to the snapshot, and return what it gives for each env now."""
        self._readers.append(read)
        for env, values in self._values.items():
            values.append(read(env, self._all))
        return [values[-1] for values in self._values.values()]

    def holds(self, ids: Sequence[int]) -> bool:
        """Whether these envs still fit the snapshot, and the first env, whose settings all use."""
        if self.broken or self._checked_in == self.watcher.turn:
            return not self.broken
        if 4 * len(ids) >= len(self._values):
            self._checked_in = self.watcher.turn
            if not self._all.intact():
                self._all = self._read_again(self._values)
        else:
            for env in (next(iter(self._values)), *ids):
                if not (env in self._each and self._each[env].intact()):
                    self._each[env] = self._read_again([env])
        return not self.broken

    def _read_again(self, envs: Iterable[int]) -> Watch:
        """Compare by value, and watch the new objects. After a checkpoint they equal the old."""
        watch = Watch()
        try:
            for env in envs:
                found = [read(env, watch) for read in self._readers]
                self.broken |= not all(map(same_values, found, self._values[env]))
        except Exception:
            self.broken = True
        self.watcher.outdated |= self.broken
        return watch


def same_values(one: tuple, other: tuple) -> bool:
    """Whether two tuples are equal in values and in types, which decide what NumPy promotes to."""
    return [*map(type, one)] == [*map(type, other)] and one == other
