"""The options that every front passes on to its engine."""

import dataclasses
import itertools
import math
import multiprocessing
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypedDict

from vecenv.validation import MOST_IN_A_SIZE, flag, positive_seconds, whole_number


class EngineKeywords(TypedDict, total=False):
    """The engine options as keywords. `context` is left out: Gymnasium has it as an argument."""

    num_workers: int | None
    affinity: Literal["auto"] | Sequence[int] | None
    step_timeout: float | None
    start_timeout: float | None
    on_failure: Literal["raise", "restart"]
    max_restarts: int | None
    threads: int | None
    devices: Sequence[int] | None
    nice: int | None
    record_dir: str | os.PathLike[str] | None
    fast: bool
    checkpoints: bool
    keep_daemons: bool


ENGINE_KEYWORDS = frozenset({*EngineKeywords.__annotations__, "context"})
_DEFAULT_RESTARTS = 10
_NEED_NO_WORKER = ("num_workers", "fast", "checkpoints", "max_concurrency")
_INTEGERS = {
    "num_workers": (0, math.inf),
    "max_restarts": (0, math.inf),
    "nice": (-20, 19),
    "max_concurrency": (1, math.inf),
}


@dataclasses.dataclass
class Options:
    """The engine options, checked. docs/api.md says what each means."""

    num_workers: int | None = None
    affinity: Literal["auto"] | Sequence[int] | None = "auto"
    context: str | None = None
    step_timeout: float | None = None
    start_timeout: float | None = None
    on_failure: Literal["raise", "restart"] = "raise"
    max_restarts: int | None = None
    threads: int | None = None
    devices: Sequence[int] | None = None
    nice: int | None = None
    record_dir: str | os.PathLike[str] | None = None
    fast: bool = True
    checkpoints: bool = False
    keep_daemons: bool = False
    max_concurrency: int | None = None

    @classmethod
    def from_keywords(cls, keywords: Any, **fixed: Any) -> "Options":
        """Check a user's keywords. `fixed` are options that the front sets itself."""
        if unknown := sorted(set(keywords) - ENGINE_KEYWORDS):
            raise TypeError(
                f"Unknown option {unknown[0]!r}. The engine options are "
                f"{', '.join(sorted(ENGINE_KEYWORDS))}."
            )
        return cls(**keywords, **fixed)

    def __post_init__(self) -> None:
        for name, span in _INTEGERS.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, whole_number(name, value, *span))
        if self.threads is not None:
            self.threads = whole_number("threads", self.threads, 1, MOST_IN_A_SIZE)
        for name in ("fast", "checkpoints", "keep_daemons"):
            setattr(self, name, flag(name, getattr(self, name)))
        for name in ("step_timeout", "start_timeout"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, positive_seconds(name, value, finite=False))
        if not (
            self.affinity is None or (isinstance(self.affinity, str) and self.affinity == "auto")
        ):
            self.affinity = _indices("affinity", self.affinity, '"auto", None or a list of CPUs')
        if self.devices is not None:
            self.devices = _indices("devices", self.devices, "a list of GPU numbers")
        if self.record_dir is not None:
            if not isinstance(self.record_dir, str | os.PathLike) or "\0" in str(self.record_dir):
                raise TypeError(f"record_dir must be a path; found {self.record_dir!r}.")
            self.record_dir = os.path.abspath(self.record_dir)
        methods = multiprocessing.get_all_start_methods()
        if self.context is not None and self.context not in methods:
            raise ValueError(f"context must be None or one of {methods}; found {self.context!r}.")
        if self.on_failure not in ("raise", "restart"):
            raise ValueError(f'on_failure must be "raise" or "restart"; found {self.on_failure!r}.')
        if self.max_restarts is not None and self.on_failure != "restart":
            raise ValueError('max_restarts has no effect without on_failure="restart".')
        if self.num_workers == 0:
            self._refuse_what_needs_a_worker()

    def _refuse_what_needs_a_worker(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            harmless = field.name in _NEED_NO_WORKER or value is None
            if not harmless and value != field.default:
                raise ValueError(
                    f"{field.name}={value!r} needs worker processes, and num_workers=0 runs the "
                    "envs in this one. Drop one of the two."
                )

    @property
    def restart_limit(self) -> int:
        """How many restarts each worker may have."""
        if self.on_failure == "raise":
            return 0
        return _DEFAULT_RESTARTS if self.max_restarts is None else self.max_restarts


def _indices(name: str, values: Any, expected: str) -> list[int]:
    listed = isinstance(values, Iterable) and not isinstance(values, str)
    items = list(itertools.islice(values, MOST_IN_A_SIZE + 1)) if listed else []
    if not 0 < len(items) <= MOST_IN_A_SIZE:
        raise ValueError(f"{name} must be {expected}; found {values!r:.200}.")
    return [whole_number(f"Each of {name}", item, 0, MOST_IN_A_SIZE) for item in items]
