"""Repeat a recorded episode in this process, ready for a debugger.

A recording holds pickles, so replaying one runs its code.
"""

import argparse

from vecenv.cli.arguments import UsageError
from vecenv.storage.recording import UnreadableRecording
from vecenv.tools.replay import replay


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a recording from record_dir=; loading it runs its code")
    parser.add_argument(
        "--pdb", action="store_true", help="enter pdb just before the call that failed"
    )


def run(args: argparse.Namespace) -> int:
    try:
        return 0 if replay(args.file, args.pdb) else 1
    except UnreadableRecording as error:
        raise UsageError(str(error)) from None
