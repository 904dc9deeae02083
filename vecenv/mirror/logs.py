"""The script's logging and warning filters, set up again in a worker without importing anything.

Handlers are copied, and not served by the parent: the lines before a crash or a hang matter most.
"""

import builtins
import contextlib
import logging
import pickle
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from vecenv.mirror.libraries import Pack


class _Handler(NamedTuple):
    level: int
    pickled: bytes | str
    formatter: bytes | str


class _Logger(NamedTuple):
    is_plain: bool
    """Whether it is of the standard class. Any other is left for its library to create."""
    level: int
    propagate: bool
    disabled: bool
    handlers: list[int]
    filters: bytes | str | None


class Logs(NamedTuple):
    """The script's logging configuration and warning filters."""

    loggers: dict[str, _Logger]
    handlers: dict[int, _Handler]
    disabled_up_to: int
    level_names: dict[int, str]
    filters: list[tuple]
    captures_warnings: bool


def read(pack: Pack, with_loggers: bool) -> Logs:
    """This process's configuration. Its loggers and handlers are read only if `with_loggers`."""
    loggers, handlers = {}, {}
    for name, logger in {"": logging.root, **logging.root.manager.loggerDict}.items():
        if not (with_loggers and isinstance(logger, logging.Logger)):
            continue
        switches = (logger.level, logger.propagate, logger.disabled)
        if switches == (logging.NOTSET, True, False) and not (logger.handlers or logger.filters):
            continue
        for handler in logger.handlers:
            if id(handler) not in handlers:
                copy = pack(_parts(handler))
                formatter = pack(handler.formatter) if isinstance(copy, str) else b""
                handlers[id(handler)] = _Handler(handler.level, copy, formatter)
        plain = type(logger) in (logging.Logger, logging.RootLogger)
        filters = pack(logger.filters) if logger.filters else None
        loggers[name] = _Logger(plain, *switches, [*map(id, logger.handlers)], filters)
    return Logs(
        loggers,
        handlers,
        logging.root.manager.disable,
        dict(logging._levelToName),
        [(*each[:2], _names(each[2]), *each[3:]) for each in _filters()],
        warnings.showwarning.__module__ == "logging",
    )


def _filters() -> Any:
    """The live list of warning filters, which from Python 3.14 may not be `warnings.filters`."""
    return getattr(warnings, "_get_filters", lambda: warnings.filters)()


def _parts(handler: logging.Handler) -> tuple[type, dict[str, Any]]:
    state = dict(vars(handler), lock=None)
    if isinstance(handler, logging.FileHandler):
        # Only the parent may empty or rotate the file. A worker follows it to the new one.
        state.update(mode="a", maxBytes=0)
        if type(handler).__module__ == "logging.handlers":
            from logging.handlers import WatchedFileHandler

            return WatchedFileHandler, dict(state, stream=None, dev=-1, ino=-1)
    return type(handler), state


def _names(category: Any) -> set[tuple[str, str]]:
    classes = category if isinstance(category, tuple) else (category,)
    return {(each.__module__, each.__name__) for each in classes}


class _ByName(type):
    """Matches a category of warnings, whose library the envs may never import."""

    names: set[tuple[str, str]]

    def __subclasscheck__(cls, other: type) -> bool:
        return not cls.names.isdisjoint(_names(other.__mro__))


def _category(names: set[tuple[str, str]]) -> type:
    module, name = min(names)
    if len(names) == 1 and module == "builtins":  # An env may warn on every step.
        return getattr(builtins, name)
    return _ByName(name, (Warning,), {"names": names})


class _Copy(logging.Handler):
    """Loads the script's handler at the first record, or writes to stderr if it cannot."""

    def __init__(self, source: _Handler) -> None:
        super().__init__(source.level)
        self._source = source
        self._real: logging.Handler | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self._real is None:
            self._real = logging.StreamHandler()  # Also for what is logged during the loading.
            self._real.setFormatter(_load(self._source.formatter))
            if parts := _load(self._source.pickled):
                handler = object.__new__(parts[0])
                vars(handler).update(parts[1])
                handler.createLock()
                self._real = handler
        self._real.handle(record)

    def flush(self) -> None:
        if self._real is not None:
            self._real.flush()


def _load(pickled: bytes | str | None) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(pickled) if isinstance(pickled, bytes) else None
    return None


class Follower:
    """Sets up the script's logging in a worker, and keeps imports from changing it."""

    def __init__(self, logs: Logs) -> None:
        self._handlers = {key: _Copy(source) for key, source in logs.handlers.items()}
        self._waiting = dict(logs.loggers)
        self._loggers: list[logging.Logger] = []
        for level, name in logs.level_names.items():
            logging.addLevelName(level, name)
        logging.captureWarnings(logs.captures_warnings)
        warnings.resetwarnings()
        _filters().extend(
            (action, message, _category(names), module, line)
            for action, message, names, module, line in logs.filters
        )
        self._set_up()
        logging.disable(logs.disabled_up_to)

    def _set_up(self) -> None:
        existing = logging.root.manager.loggerDict
        for name, wanted in list(self._waiting.items()):
            if wanted.is_plain or isinstance(existing.get(name), logging.Logger):
                del self._waiting[name]
                logger = logging.getLogger(name)
                self._loggers.append(logger)
                handlers = [self._handlers[key] for key in wanted.handlers]
                filters = [_Filters(wanted.filters)] if wanted.filters else []
                _set(logger, wanted.level, wanted.propagate, wanted.disabled, handlers, filters)

    @contextlib.contextmanager
    def repeating_an_import(self) -> Iterator[None]:
        """Silence an import's warnings and undo its logging set-up: the parent has had both."""
        saved = [
            (each, each.level, each.propagate, each.disabled, each.handlers[:], each.filters[:])
            for each in self._loggers
        ]
        disabled_up_to = logging.root.manager.disable
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            for settings in saved:
                _set(*settings)
            self._set_up()
            logging.disable(disabled_up_to)  # This also has loggers look at their levels again.


class _Filters:
    """A logger's filters, which are unpickled at the first record."""

    def __init__(self, pickled: bytes | str) -> None:
        self._pickled: bytes | str | None = pickled
        self._real = logging.Filterer()

    def filter(self, record: logging.LogRecord) -> Any:
        if self._pickled is not None:
            pickled, self._pickled = self._pickled, None
            self._real.filters = _load(pickled) or []
        return self._real.filter(record)


def _set(logger: logging.Logger, *settings: Any) -> None:
    logger.level, logger.propagate, logger.disabled, logger.handlers, logger.filters = settings
