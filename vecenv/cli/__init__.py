"""The `vecenv` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from vecenv import __version__
from vecenv.cli import bench, check, replay, tune
from vecenv.cli.arguments import UsageError

_COMMANDS = {"bench": bench, "tune": tune, "check": check, "replay": replay}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in `sys.argv`, and return its exit status."""
    parser = argparse.ArgumentParser(prog="vecenv")
    parser.add_argument("--version", action="version", version=f"vecenv {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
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
