"""Find the fastest worker count, affinity and batch size for an env."""

import argparse
import dataclasses
import re

from vecenv.cli.arguments import UsageError, add_target, find_target, import_from_here, positive
from vecenv.registration import SpecFactory
from vecenv.tools.bench import Target
from vecenv.tools.rounds import Policy
from vecenv.tools.tuning import tune


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    seconds, option = positive(float), parser.add_argument
    option("--num-envs", type=positive(int), help="default: try several counts")
    option("--seconds", type=seconds, default=30.0, help="the time budget; default: 30")
    option = parser.add_mutually_exclusive_group().add_argument
    option("--policy", metavar="MODULE:FUNCTION", help="maps observations to actions, in batches")
    option("--policy-seconds", type=seconds, help="the time that your policy takes for a batch")


def run(args: argparse.Namespace) -> int:
    target = find_target(args)
    policy = None if args.policy is None else _find_policy(args.policy)
    try:
        tuning = tune(
            target.env_fn,
            args.num_envs,
            seconds=args.seconds,
            policy=policy,
            policy_seconds=args.policy_seconds,
        )
    except Exception as error:
        raise UsageError(f"{type(error).__name__}: {error}".splitlines()[0]) from error
    print(dataclasses.replace(tuning, env_fn_code=_code(target)))
    return 0


def _find_policy(name: str) -> Policy:
    module, _, function = name.rpartition(":")
    if not module:
        raise UsageError(f"--policy is written MODULE:FUNCTION; found {name!r}.")
    try:
        return getattr(import_from_here(module), function)
    except (ImportError, AttributeError, OSError) as error:
        raise UsageError(f"cannot find {name}: {error}") from error


def _code(target: Target) -> str:
    arguments = [f"{key}={value!r}" for key, value in target.keywords.items()]
    name = re.sub(r".*?([^/\\]+)\.py:", r"\1:", target.name)  # A file goes by its module's name.
    if isinstance(target.env_fn, SpecFactory):
        return f"lambda: gym.make({', '.join([repr(name), *arguments])})"
    return f"lambda: {name.replace(':', '.')}({', '.join(arguments)})"
