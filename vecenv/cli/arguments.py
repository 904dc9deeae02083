"""What the commands' arguments share."""

import argparse
import ast
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

from vecenv.envpool.tasks import find_task, list_all_envs
from vecenv.registration import SpecFactory, find_spec
from vecenv.simulators import SIMULATORS
from vecenv.tools.bench import Target
from vecenv.validation import MOST_ENVS, MOST_SECONDS, require


class UsageError(Exception):
    """A mistake on the command line, shown as one line."""


def add_target(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Add the arguments that name an env: ENV, and any KEY=VALUE."""
    parser.add_argument(
        "env",
        metavar="ENV",
        nargs="?" if default else None,
        default=default,
        help="a Gymnasium or EnvPool id, package:Id, module:factory or file.py:Class",
    )
    parser.add_argument(
        "keywords", metavar="KEY=VALUE", nargs="*", default=[], help="arguments for the env"
    )


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """An argparse type for a positive `int` or `float` of a sensible size."""

    def parse(text: str) -> float:
        if not (value := kind(text)) > 0:
            raise ValueError(text)
        if value > (most := MOST_ENVS if kind is int else MOST_SECONDS):
            raise argparse.ArgumentTypeError(f"at most {most:,}; found {text}")
        return value

    parse.__name__ = f"positive {kind.__name__}"
    return parse


def find_target(args: argparse.Namespace) -> Target:
    """The env that the arguments of `add_target` name. Raises `UsageError` if there is none."""
    name, keywords = args.env, dict(map(_keyword, args.keywords))
    if name.endswith(".py"):
        raise UsageError(f"name the env's class or factory too, as in {name}:MyEnv.")
    source, _, env_id = name.rpartition(":")
    try:
        if source:
            factory = getattr(import_from_here(source), env_id, None)
            if callable(factory):
                return Target(name, keywords, functools.partial(factory, **keywords))
        elif name not in gymnasium.registry and name in list_all_envs():
            return Target(name, keywords, find_task(name, keywords).env_fn(0))
        for simulator in SIMULATORS:
            if registrar := simulator.registrar(env_id):
                require(*registrar)
        return Target(name, keywords, SpecFactory(find_spec(env_id), keywords))
    except (
        ImportError,
        OSError,
        SyntaxError,
        TypeError,
        ValueError,
        gymnasium.error.Error,
    ) as error:
        reason = " ".join(str(error).split())
        if isinstance(error, gymnasium.error.NameNotFound | gymnasium.error.NamespaceNotFound):
            reason = f"{reason} {_advice(source, env_id)}"
        raise UsageError(f"cannot find {name}: {reason}") from error


def _advice(source: str, env_id: str) -> str:
    if source:
        return f"Nor has {source} a class or function called {env_id}."
    # Packages tend to start their ids with their own name, as in MiniGrid-Empty-5x5-v0.
    guess = re.split("[-/]", env_id)[0].lower()
    package = guess if guess.isidentifier() and importlib.util.find_spec(guess) else "package"
    return f"If importing a package registers this id, write {package}:{env_id}."


def import_from_here(source: str) -> ModuleType:
    """Import a module by name or by file. An installed package outranks a file of its name."""
    if not source.endswith(".py"):
        sys.path.append(os.getcwd())
        return importlib.import_module(source)
    path = Path(source).resolve(strict=True)
    sys.path.append(str(path.parent))
    name = re.sub(r"\W", "_", path.stem)
    while (found := importlib.util.find_spec(name)) and found.origin != str(path):
        name += "_"  # The file must not displace a library of the same name.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _keyword(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (equals and key.isidentifier()):
        raise UsageError(f"an argument for the env is written KEY=VALUE; found {text!r}.")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, value
