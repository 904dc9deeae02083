"""Measure steps a second, beside Gymnasium, EnvPool and the limit of the cores."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import platform
import statistics
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from vecenv.cli import UsageError, targets
from vecenv.cli.lineup import PEERS, Lineup, line_up
from vecenv.system.cpus import processor_name, read_topology
from vecenv.tools.rounds import Round

_PACKAGES = ("vecenv", "gymnasium", "numpy", "mujoco", "ale-py", "vizdoom", "nle", "envpool")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets.add_arguments(parser, default="CartPole-v1")
    count, option = targets.positive(int), parser.add_argument
    option("--num-envs", type=count, help="default: 8 for each core")
    option("--num-workers", type=int, help="default: one for each core")
    option("--batch-size", type=count, help="also measure Pool, with batches of this size")
    option("--rounds", type=count, default=5, help="default: 5")
    option("--seconds", type=targets.positive(float), default=1.0, help="of a round; default: 1")
    option("--peers", default=",".join(PEERS), help="what to compare with; default: %(default)s")
    option("--json", nargs="?", const="-", metavar="FILE", help="write JSON here, or print it")


def run(args: argparse.Namespace) -> int:
    target = targets.resolve(args)
    num_envs = args.num_envs or 8 * read_topology().usable_cores
    rates = measure(_lineup(target, num_envs, args), args.rounds, args.seconds)
    report = {
        "format": 1,
        "env": target.name,
        "keywords": target.keywords,
        "num_envs": num_envs,
        "batch_size": args.batch_size,
        "seconds": args.seconds,
        "machine": machine(),
        "results": summarise(rates),
    }
    if args.json != "-":
        Console().print(*_tables(report))
    if args.json:
        text = json.dumps(report, indent=1, default=repr)
        print(text) if args.json == "-" else Path(args.json).write_text(text + "\n")
    return 0


def _lineup(target: targets.Target, num_envs: int, args: argparse.Namespace) -> Lineup:
    peers = [peer for peer in args.peers.split(",") if peer]
    if unknown := set(peers) - set(PEERS):
        raise UsageError(f"--peers takes any of {', '.join(PEERS)}; found {unknown.pop()!r}.")
    if args.num_workers is not None and args.num_workers < 0:
        raise UsageError("--num-workers cannot be negative.")
    size = args.batch_size
    if size and num_envs % size:
        raise UsageError(f"--batch-size must divide the {num_envs} envs, so that rounds can drain.")
    return line_up(target, num_envs, args.num_workers, size, peers)


def measure(lineup: Lineup, rounds: int, seconds: float) -> dict[str, list[float]]:
    """Each one's rate in each round. They take turns, so that a slow spell falls on all alike."""
    console = Console(stderr=True)
    # Without a thread to redraw it, which would compete with what is being timed.
    bar = Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )
    with contextlib.ExitStack() as stack, bar:
        task = bar.add_task("", total=len(lineup) * (rounds + 1))
        running: dict[str, Round] = {}
        for name, start in lineup.items():
            bar.update(task, description=f"Starting {name}", refresh=True)
            try:
                running[name] = stack.enter_context(start())
                running[name](seconds / 2)
            except Exception as error:
                if not running:
                    raise UsageError(f"{type(error).__name__}: {error}") from error
                running.pop(name, None)
                console.print(f"{name} cannot run this env: {error!r}", markup=False)
            bar.advance(task)
        rates: dict[str, list[float]] = {name: [] for name in running}
        for number in range(rounds):
            for name in reversed(running) if number % 2 else running:
                bar.update(task, description=f"Round {number + 1}: {name}", refresh=True)
                rates[name].append(running[name](seconds))
                bar.advance(task)
    return rates


def summarise(rates: dict[str, list[float]]) -> dict[str, dict[str, Any]]:
    """Medians. A ratio is the median of the ratios within each round."""
    return {
        name: {
            "steps_per_second": statistics.median(own),
            "rounds": own,
            "times": {
                other: statistics.median(a / b for a, b in zip(own, theirs, strict=True))
                for other, theirs in rates.items()
                if other != name
            },
        }
        for name, own in rates.items()
    }


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "processor": processor_name(),
        "cores": read_topology().usable_cores,
        "versions": versions,
    }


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
    ratios = Table("", *(Column(f"x {peer}", justify="right") for peer in peers))
    for name, result in results.items():
        if name not in peers:
            ratios.add_row(name, *(f"{result['times'][peer]:.2f}" for peer in peers))
    return [rates, ratios] if peers else [rates]
