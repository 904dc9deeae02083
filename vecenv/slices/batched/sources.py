"""Tells whether the code that a method would run is the code that its batched form was matched to.

A version number would not do: it misses a patched class, and would turn away each new release,
though most change none of this code.
"""

import ast
import contextlib
import functools
import hashlib
import linecache
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

# What a step names, but a batched form either calls itself or never stands in for.
_NOT_STEPPING = {
    "unwrapped", "np_random", "action_space", "observation_space", "render", "map_action_idx",
}  # fmt: skip
_NO_EFFECT = {"annotation", "returns", "type_comment", "type_params", "kind", "ctx", "msg"}


class Source(NamedTuple):
    """The code that one method of a class runs."""

    digest: str
    methods: frozenset[str]
    """The names of all the class's methods, which an attribute of an instance must not hide."""
    patched: frozenset[str]
    """The names of the methods that another package has put into the class."""
    run: frozenset[str]
    """The methods and properties that make up the digest."""
    named: frozenset[str]
    """All the attributes and globals that the methods in `run` name."""
    helpers: frozenset[tuple[ModuleType, str]]
    """The module and the name of each function that those methods call."""


_known: dict[tuple[type, str], tuple[Source, list[Any], list[dict]]] = {}
"""Each answer, the classes and modules that it came from, and what they held then."""


def source_of(cls: type, method: str) -> Source:
    """Describe the code that a method runs. It is cached until a class or a module changes."""
    if (cls, method) in _known:
        source, namespaces, copies = _known[cls, method]
        with contextlib.suppress(ValueError):  # An array has been replaced.
            if namespaces == copies:
                return source
    functions, run, helpers = _functions_run(cls, method)
    code = [each.__code__ for each in functions if type(each) is FunctionType]
    methods = [
        (name, _package(base.__module__), _package(item.__globals__.get("__name__", "")))
        for base in cls.__mro__
        for name, item in vars(base).items()
        if type(item) is FunctionType
    ]
    source = Source(
        digest_of_all(functions),
        frozenset(name for name, _, _ in methods),
        frozenset(name for name, home, origin in methods if home != origin),
        frozenset(run),
        frozenset(name for each in code for name in each.co_names) - _NOT_STEPPING,
        frozenset(helpers),
    )
    modules = [getattr(function, "__globals__", {}) for function in functions]
    namespaces = [*map(vars, cls.__mro__), *{id(each): each for each in modules}.values()]
    _known[cls, method] = source, namespaces, [*map(dict, namespaces)]
    return source


def _package(module: str) -> str:
    return module.partition(".")[0]


def _functions_run(
    cls: type, method: str
) -> tuple[list[Any], set[str], set[tuple[ModuleType, str]]]:
    """The method, and the methods and the functions of its own module that it calls.

    Also returns `Source.run` and `Source.helpers`.
    Every definition of a method counts, since one may call the next through `super()`.
    """
    found: list[Any] = []
    pending: list[Any] = []
    run: set[str] = set()
    helpers: set[tuple[ModuleType, str]] = set()

    def add_method(name: str) -> None:
        for base in cls.__mro__:
            item = vars(base).get(name)
            if callable(function := item.fget if isinstance(item, property) else item):
                pending.append(function)
                run.add(name)

    add_method(method)
    while pending:
        function = pending.pop()
        if function in found:
            continue
        found.append(function)
        for name in function.__code__.co_names if type(function) is FunctionType else ():
            helper = function.__globals__.get(name)
            if type(helper) is FunctionType and helper.__module__ == function.__module__:
                pending.append(helper)
                module = sys.modules.get(helper.__module__)
                if module and vars(module) is function.__globals__:
                    helpers.add((module, name))
            elif name not in _NOT_STEPPING:
                add_method(name)
    return found, run, helpers


def digest_of_all(functions: Iterable[object]) -> str:
    return _digest("".join(sorted(map(digest_of, functions))))


def digest_of(function: object) -> str:
    """A digest of one function's source, or "unknown" if there is no source to read."""
    if type(function) is not FunctionType:
        return "unknown"
    code = function.__code__
    return _digest_at(code.co_filename, code.co_firstlineno, code.co_name)


@functools.cache
def _digest_at(path: str, line: int, name: str) -> str:
    found = [node for node in _around(_tree_of(path), line) if _begins(node) == (line, name)]
    return _digest(" ".join(_words(found[-1], []))) if found else "unknown"


@functools.lru_cache(4)
def _tree_of(path: str) -> ast.AST:
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:
        return ast.Pass()


def _around(node: ast.AST, line: int) -> Iterator[ast.AST]:
    """The nodes that span a line. To walk whole files would slow each worker's start by a tenth."""
    for child in ast.iter_child_nodes(node):
        if _begins(child)[0] <= line <= getattr(child, "end_lineno", line):
            yield child
            yield from _around(child, line)


def _begins(node: Any) -> tuple[int, str | None]:
    """A node's first line and name, as a function's code object has them."""
    first = (getattr(node, "decorator_list", None) or [node])[0]
    name = "<lambda>" if isinstance(node, ast.Lambda) else getattr(node, "name", None)
    return getattr(first, "lineno", 0), name


def _words(node: Any, words: list[str]) -> list[str]:
    """A syntax tree without its docstrings, annotations and messages, alike on every Python."""
    if isinstance(node, list):
        for item in node:
            _words(item, words)
    elif not isinstance(node, ast.AST):
        words.append(repr(node))
    elif isinstance(node, (ast.Raise, ast.JoinedStr)):
        words.append(type(node).__name__)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        words.append(type(node).__name__)
        for name in sorted(node._fields):
            value = getattr(node, name, None)
            if name not in _NO_EFFECT and value is not None and value != []:
                words += name, "("
                _words(value, words).append(")")
    return words


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=4).hexdigest()
