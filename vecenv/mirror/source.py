"""The parent's end: what workers are told at once, and the answers to what they ask later."""

import math
import sys
import time
import warnings
from collections.abc import Iterable
from typing import Any

from vecenv.mirror import libraries, logs, modules, patches
from vecenv.mirror.arrival import Program
from vecenv.mirror.catalogue import Catalogue, namespace
from vecenv.mirror.fetching import Path
from vecenv.mirror.objects import Packer
from vecenv.mirror.script import Outline
from vecenv.mirror.store import Key, Store

_UNASKED_LIMIT = 8 << 20  # For a value that is sent in case it is wanted.
_LINGER_SECONDS = 0.003  # One question is usually followed by another.


class Mirror:
    """Nothing of the script is pickled until a worker wants it, so what envs don't use is free.

    Workers on other machines cannot ask. For them, pass `remote`, and answer in advance.
    """

    def __init__(self, remote: bool = False) -> None:
        self._catalogue = Catalogue()
        self.store = Store()
        self.packer = Packer(self.store, self._catalogue, remote)
        self._patches = patches.find(self._catalogue)
        self._script = Outline.of(sys.modules["__main__"])
        found = namespace(sys.modules["__main__"])
        self._definitions = {name: found.get(name) for name in self._script.simple}
        """As they are now. Other values are not held, since they may be large."""
        self._values: dict[str, dict[Path, Any]] = {}

    def finish(self) -> None:
        """Call this once the factories are packed, and before a worker starts."""
        pack = self.packer.value
        settings = logs.read(pack), libraries.read(pack)
        program = Program(self._script, self._catalogue.origins, *settings, self._patches)
        self.store.publish(("program",), program)
        self.packer.sharing.started = True
        self._forget()

    def answer(self) -> bool:
        """Whether workers had asked anything. Call this often while waiting for them."""
        answered = False
        while self._answer_those_asked():
            answered = True
            time.sleep(_LINGER_SECONDS)
        return answered

    def _answer_those_asked(self) -> bool:
        key = None
        try:
            for key in self.store.questions():
                self.store.publish(key, self._answer(key, math.inf))
                if key[0] == "warning":
                    warnings.warn(key[1], stacklevel=2)
        finally:
            self._forget()
        return key is not None

    def answer_in_advance(self, wanted: Iterable[str]) -> None:
        """Answer all that might be asked, but for large values that are not `wanted` by name."""
        for name in wanted:
            key = ("value", "__main__", name)
            self.store.publish(key, self._answer(key, math.inf))
        outlines = {name: origin.outline for name, origin in self._catalogue.origins.items()}
        keys: list[Key] = []
        for name, outline in {**outlines, "__main__": self._script}.items():
            keys += [("value", name, each) for each in outline.names] if outline else []
        for name, found in self._patches.items():
            keys += [("value", name, *patch.path) for patch in found]
        for name in self._catalogue.own:
            keys += [("module", name), *(("value", name, *path) for path in self._values_of(name))]
        for each in keys:
            self.store.publish(each, self._answer(each, _UNASKED_LIMIT))
        self._forget()

    def _answer(self, key: Key, limit: float) -> Any:
        kind, name, *path = key
        if kind == "module":
            return modules.summarize(name, self._catalogue, path)
        if kind == "warning":
            return None
        if kind == "small":
            limit = _UNASKED_LIMIT
        if name == "__main__" and path[0] in self._definitions:
            return self.packer.value(self._definitions[path[0]], limit)
        origin = self._catalogue.origins.get(name)
        try:
            if name in self._patches or (origin and origin.own):
                return self.packer.value(self._values_of(name)[tuple(path)], limit, key[1:])
            return self.packer.value(namespace(sys.modules[name])[path[0]], limit)
        except KeyError:
            return "it has been deleted"

    def _values_of(self, name: str) -> dict[Path, Any]:
        if name not in self._values:
            self._values[name] = modules.values(sys.modules.get(name))
        return self._values[name]

    def _forget(self) -> None:
        self._values.clear()
        self.packer.forget()

    def close(self) -> None:
        self._forget()
        self._definitions.clear()
        self.packer.sharing.close()
        self.store.close()
