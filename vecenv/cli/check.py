"""Tell whether an env is reproducible, can share a process, fits its space and cleans up."""

from __future__ import annotations

import argparse

from vecenv.cli import UsageError, targets
from vecenv.tools.checking import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_arguments(parser)
    option = parser.add_argument
    option("--steps", type=int, default=300, help="of each run; default: 300")
    option(
        "--timeout",
        type=targets.positive(float),
        default=60.0,
        help="seconds for one call into the env; default: 60",
    )


def run(args: argparse.Namespace) -> int:
    target = targets.resolve(args)
    try:
        findings = check(target.env_fn, steps=args.steps, timeout=args.timeout)
    except ValueError as error:
        raise UsageError(str(error)) from error
    print(findings)
    return 0 if findings.ok else 1
