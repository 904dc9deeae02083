"""Repeat a recorded episode in this process, ready for a debugger.

A recording holds pickles, so replaying one runs its code.
"""

import argparse

from vecenv.cli.arguments import UsageError
from vecenv.errors import VecEnvError
from vecenv.tools.replay import count_entries, replay


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a recording from record_dir=; loading it runs its code")
    parser.add_argument(
        "--pdb", action="store_true", help="enter pdb just before the call that failed"
    )


def run(args: argparse.Namespace) -> int:
    try:
        count = count_entries(args.file)
    except (OSError, VecEnvError) as error:
        raise UsageError(str(error)) from None
    return 0 if replay(args.file, count, args.pdb) else 1
