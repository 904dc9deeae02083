"""Measure steps per second, beside Gymnasium, EnvPool and the limit of the cores."""

import argparse
import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from vecenv.cli.arguments import UsageError, add_target, find_target, positive
from vecenv.slices.joint import MultiAgentEnv
from vecenv.system.cpus import read_topology
from vecenv.tools.bench import (
    PEERS,
    Acting,
    CannotStart,
    line_up,
    line_up_agents,
    machine,
    measure,
    summarise,
)
from vecenv.validation import require

_LEGEND = {
    "vecenv batched": """\
each worker hosts Gymnasium's own vector form of this env, as with
make_vec(id, num_envs, "vector_entry_point").""",
    "limit": """\
a bare loop on each core steps its share of the envs, with no policy, no
waiting and no results to deliver. It is the most that these cores can do one env
at a time, so only envs that are stepped as a batch can pass it.""",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser, default="CartPole-v1")
    count, seconds, option = positive(int), positive(float), parser.add_argument
    option("--num-envs", type=count, help="default: 8 for each core")
    option("--num-workers", type=int, help="default: one for each core")
    option("--batch-size", type=count, help="also measure Pool, with batches of this size")
    option("--rounds", type=count, default=5, help="default: 5")
    option("--seconds", type=seconds, default=1.0, help="of a round; default: 1")
    policy = parser.add_mutually_exclusive_group().add_argument
    policy("--torch-policy", action="store_true", help="act with CleanRL's PPO agent, untrained")
    policy("--policy-seconds", type=seconds, default=0.0, help="a sleep per batch, as for a GPU")
    option("--peers", default=",".join(PEERS), help="what to compare with; default: %(default)s")
    option("--json", nargs="?", const="-", metavar="FILE", help="write JSON here, or print it")


def run(args: argparse.Namespace) -> int:
    target = find_target(args)
    num_envs, size = args.num_envs or 8 * read_topology().usable_cores, args.batch_size
    peers = [peer for peer in args.peers.split(",") if peer]
    if unknown := set(peers) - set(PEERS):
        raise UsageError(f"--peers takes any of {', '.join(PEERS)}; found {unknown.pop()!r}.")
    if args.num_workers is not None and args.num_workers < 0:
        raise UsageError("--num-workers cannot be negative.")
    if size and num_envs % size:
        raise UsageError(f"--batch-size must divide the {num_envs} envs, so that rounds can drain.")
    if args.torch_policy:
        try:
            require("torch", "torch")  # Before the envs are built, as in a training script.
        except ModuleNotFoundError as error:
            raise UsageError(str(error)) from error
    acting = Acting(args.policy_seconds, args.torch_policy)
    lineup = line_up(target, num_envs, args.num_workers, size, peers, acting)
    try:
        try:
            rates = measure(lineup, args.rounds, args.seconds)
        except CannotStart as error:
            if not isinstance(error.__cause__, MultiAgentEnv):
                raise
            if size or args.torch_policy:
                option = "--batch-size" if size else "--torch-policy"
                raise UsageError(f"{option} cannot be measured on a PettingZoo env.") from None
            lineup = line_up_agents(target, num_envs, args.num_workers, peers, args.policy_seconds)
            rates = measure(lineup, args.rounds, args.seconds)
    except CannotStart as error:
        raise UsageError(str(error)) from error
    report = {
        "format": 1,
        "env": target.name,
        "keywords": target.keywords,
        "num_envs": num_envs,
        "batch_size": size,
        "seconds": args.seconds,
        "policy_seconds": args.policy_seconds,
        "torch_policy": args.torch_policy,
        "machine": machine(),
        "results": summarise(rates),
    }
    if args.json != "-":
        Console().print(*_tables(report))
        for name in rates:
            if name in _LEGEND:
                print(f"{name}: {_LEGEND[name]}")
    if args.json:
        text = json.dumps(report, indent=1, default=repr)
        print(text) if args.json == "-" else Path(args.json).write_text(text + "\n")
    return 0


def _tables(report: dict[str, Any]) -> list[Table]:
    results = report["results"]
    title = f"{report['env']} x{report['num_envs']} on {report['machine']['cores']} cores"
    rates = Table(
        "", Column("steps/s", justify="right"), Column("range", justify="right"), title=title
    )
    for name, result in results.items():
        spread = f"{min(result['rounds']):,.0f}-{max(result['rounds']):,.0f}"
        rates.add_row(name, f"{result['steps_per_second']:,.0f}", spread)
    peers = [name for name in results if not name.startswith("vecenv")]
    ours = [name for name in results if name not in peers]
    columns = (Column(name.replace(" ", "\n"), justify="right") for name in ours)
    ratios = Table(Column(no_wrap=True), *columns, box=None)
    for peer in peers:
        ratios.add_row(f"x {peer}", *(f"{results[name]['times'][peer]:.2f}" for name in ours))
    return [rates, ratios] if peers else [rates]
