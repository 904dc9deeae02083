"""Carries an env's exception to the parent, as its own type wherever that can be rebuilt."""

import contextlib
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vecenv.errors import RemoteTraceback, VecEnvError
from vecenv.pickling import Kept, Sealed, unseal

_SHOWN = 4  # Different errors, of envs that raise at once.


class Location(NamedTuple):
    """A node of a cluster."""

    node_id: str
    address: str

    def __str__(self) -> str:
        return f"node {self.node_id[:8]} at {self.address}"


class Failure(NamedTuple):
    env: int
    operation: str
    summary: str
    traceback: str
    forms: list[Sealed]
    """Ways to rebuild the exception, best first."""
    recording: str | None = None
    node: Location | None = None
    unresolved: bool = False
    """Whether the worker lacks a module or a name, which the caller's process may have."""
    advice: str = ""

    def __str__(self) -> str:
        return f"env {self.env} raised in {self.operation}: {self.summary}"


def capture(
    env: int, operation: str, error: BaseException, seal: Callable[[Any], Sealed]
) -> Failure:
    text = "".join(traceback.format_exception(error))
    try:
        message = str(error)
    except Exception:
        message = "(its message could not be made)"
    forms = []
    # Unpickling calls the constructor with `args`, which fails or garbles the message for many
    # classes; `_Bare` goes round it.
    bare = (_Bare(type(error), error.args, vars(error)), _Bare(type(error), (message,), {}))
    for form in (error, *bare):
        with contextlib.suppress(Exception):
            forms.append(seal((form, message)))
    return Failure(env, operation, f"{type(error).__name__}: {message}", text, forms)


class _Bare(NamedTuple):
    cls: type[BaseException]
    args: tuple
    attributes: dict[str, Any]

    def build(self) -> BaseException:
        error = self.cls.__new__(self.cls)
        error.args = self.args
        vars(error).update(self.attributes)
        return error


def as_exception(failures: Sequence[Failure], remedy: str = "") -> BaseException:
    """The first failure's exception, with the traceback of each different one as its cause."""
    alike: dict[str, list[Failure]] = {}
    for failure in failures:
        alike.setdefault(failure.traceback, []).append(failure)
    groups, first = list(alike.values())[:_SHOWN], failures[0]
    notes = [f"Raised by env {first.env} in {first.operation}."]
    if first.operation == "policy":
        notes = [f"Raised while the policy ran, in the worker of env {first.env}."]
    if groups[0][1:]:
        notes.append(f"Also, {_who(groups[0][1:])} raised the same.")
    notes += [f"Also, {_who(g)} raised in {g[0].operation}: {g[0].summary}." for g in groups[1:]]
    if others := len(failures) - sum(map(len, groups)):
        notes.append(f"{others} more envs raised.")
    if first.recording:
        notes.append(f"To repeat it: vecenv replay {first.recording}")
    if first.node:
        notes.append(f"Env {first.env} is on {first.node}.")
    error = _rebuild(first)
    annotate(error, " ".join(filter(None, [*notes, first.advice, remedy])))
    with contextlib.suppress(AttributeError):  # A frozen dataclass.
        error.env_id = first.env  # type: ignore[attr-defined]
        if first.recording:
            error.recording = first.recording  # type: ignore[attr-defined]
        if first.node:
            error.node = first.node.node_id  # type: ignore[attr-defined]
    if not (first.forms and isinstance(first.forms[0], Kept)):  # That one has its real traceback.
        texts = [f"\n{_who(g)}, in {g[0].operation}:\n{g[0].traceback}" for g in groups]
        BaseException.__setattr__(error, "__cause__", RemoteTraceback("".join(texts).rstrip()))
    return error


def _who(group: list[Failure]) -> str:
    if len(group) <= _SHOWN:
        return " and ".join(f"env {failure.env}" for failure in group)
    return f"{len(group)} envs from env {group[0].env} on"


def _rebuild(failure: Failure) -> BaseException:
    rebuilt = []
    for sealed in failure.forms:
        with contextlib.suppress(Exception):
            form, message = unseal(sealed)
            error = form.build() if isinstance(form, _Bare) else form
            if str(error) == message:
                return error
            rebuilt.append(error)
    return rebuilt[0] if rebuilt else VecEnvError(failure.summary)


def annotate(error: BaseException, note: str) -> None:
    """Put the note in the message where that is a plain string, and beside it otherwise."""
    args = error.args
    if len(args) <= 1 and str(error) == (args[0] if args and type(args[0]) is str else ""):
        BaseException.__setattr__(error, "args", (f"{error}\n{note}".lstrip(),))
        if note in str(error):
            return
        BaseException.__setattr__(error, "args", args)
    vars(error).setdefault("__notes__", []).append(note)
