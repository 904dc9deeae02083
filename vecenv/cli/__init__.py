"""The `vecenv` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

_COMMANDS = ("bench", "tune", "check", "replay")


class UsageError(Exception):
    """A mistake on the command line, shown as one line."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vecenv")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"vecenv.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args, rest = parser.parse_known_args(argv)
    # argparse leaves an env's keywords over when they come after an option.
    if rest and not (hasattr(args, "keywords") and all(word[:1] != "-" for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.keywords = [*args.keywords, *rest]
    try:
        return int(args.run(args))
    except UsageError as error:
        print(f"vecenv {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
