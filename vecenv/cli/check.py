"""Tell whether an env is reproducible, can share a process, fits its space and cleans up."""

import argparse

from vecenv.cli.arguments import UsageError, add_target, find_target, positive
from vecenv.tools.checking import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    option = parser.add_argument
    option("--steps", type=int, default=300, help="of each run; default: 300")
    option("--timeout", type=positive(float), default=60.0, help="seconds per call; default: 60")


def run(args: argparse.Namespace) -> int:
    target = find_target(args)
    try:
        findings = check(target.env_fn, steps=args.steps, timeout=args.timeout)
    except ValueError as error:
        raise UsageError(str(error)) from error
    print(findings)
    return 0 if findings.ok else 1
