"""What the commands' arguments share. ENV is a Gymnasium id, `module:Id` or `module:factory`."""

import argparse
import ast
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import gymnasium

from vecenv.envpool.tasks import find_task, list_all_envs
from vecenv.registration import SpecFactory, find_spec
from vecenv.simulators import SIMULATORS
from vecenv.tools.bench import Target
from vecenv.validation import require


class UsageError(Exception):
    """A mistake on the command line, shown as one line."""


def add_target(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "env",
        metavar="ENV",
        nargs="?" if default else None,
        default=default,
        help="a Gymnasium or EnvPool id, module:Id or module:factory",
    )
    parser.add_argument(
        "keywords", metavar="KEY=VALUE", nargs="*", default=[], help="arguments for the env"
    )


def positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    """An argparse type."""

    def parse(text: str) -> Any:
        if not (value := kind(text)) > 0:
            raise ValueError(text)
        return value

    parse.__name__ = f"positive {kind.__name__}"
    return parse


def find_target(args: argparse.Namespace) -> Target:
    name, keywords = args.env, dict(map(_keyword, args.keywords))
    module, _, attribute = name.rpartition(":")
    try:
        if module:
            factory = getattr(import_from_here(module), attribute, None)
            if callable(factory):
                return Target(name, keywords, functools.partial(factory, **keywords))
        if name not in gymnasium.registry and name in list_all_envs():
            return Target(name, keywords, find_task(name, keywords).env_fn(0))
        for simulator in SIMULATORS:
            if registrar := simulator.registrar(name):
                require(*registrar)
        return Target(name, keywords, SpecFactory(find_spec(name), keywords))
    except (ImportError, TypeError, ValueError, gymnasium.error.Error) as error:
        raise UsageError(f"cannot find {name}: {' '.join(str(error).split())}") from error


def import_from_here(module: str) -> Any:
    sys.path.append(os.getcwd())  # As `python -m` has it.
    return importlib.import_module(module)


def _keyword(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (equals and key.isidentifier()):
        raise UsageError(f"an argument for the env is written KEY=VALUE; found {text!r}.")
    try:
        return key, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return key, value
