"""The tables of docs/performance.md: `python -m benchmarks.tables [--measure] TABLE...`.

Each row is three runs of `vecenv bench`, whose reports are kept in benchmarks/results/, one a line.
For a quick look at one row, use `--quick TABLE --rows TEXT`.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from vecenv.cli import bench

ROOT = Path(__file__).parent.parent
RUNS = 3
METHOD = "--rounds 7 --seconds 0.2 --json"
OWN = "benchmarks.workloads:"

GYMNASIUM = {
    "2 CartPole-v1": "CartPole-v1 --num-envs 2",
    "8 CartPole-v1": "CartPole-v1 --num-envs 8",
    "64 CartPole-v1": "CartPole-v1 --num-envs 64",
    "16 HalfCheetah-v5": "HalfCheetah-v5 --num-envs 16",
    "16 HalfCheetah-v4, CleanRL's stack": f"{OWN}cleanrl_mujoco --num-envs 16",
    "16 Ant-v5": "Ant-v5 --num-envs 16",
    "16 Breakout": f"{OWN}breakout --num-envs 16",
    "16 Breakout, CleanRL's stack": f"{OWN}cleanrl_breakout --num-envs 16",
    "16 NetHackScore-v0": "NetHackScore-v0 --num-envs 16",
    "8 VizdoomBasic-v1": "VizdoomBasic-v1 --num-envs 8",
    "16 of a user's own env": f"{OWN}Herding --num-envs 16",
}
POLICY = {
    "4 CartPole-v1": "CartPole-v1 --num-envs 4",
    "16 HalfCheetah-v5": "HalfCheetah-v5 --num-envs 16",
    "16 HalfCheetah-v4, CleanRL's stack": f"{OWN}cleanrl_mujoco --num-envs 16",
    "16 of a user's own env": f"{OWN}Herding --num-envs 16",
}
CROWDED = {
    "4 CartPole-v1": "CartPole-v1 --num-envs 4",
    "8 HalfCheetah-v5": "HalfCheetah-v5 --num-envs 8",
}
FAMILIES = {
    f"{count} {task}": f"{task} --num-envs {count}"
    for count, task in (
        (16, "MiniGrid-DoorKey-8x8-v0"),
        (16, "FetchPush-v4"),
        (4, "MetaWorld/Reach-v3"),
        (16, "HighwayFast-v0"),
    )
}
POOL = {
    "16 Ant-v5, by 8": "Ant-v5 --num-envs 16 --batch-size 8",
    "16 Breakout, by 8": f"{OWN}breakout --num-envs 16 --batch-size 8",
    "32 Ant-v5 with rare slow steps, by 8": f"{OWN}rare_slow_steps --num-envs 32 --batch-size 8",
}
ENVPOOL = {
    f"{count} {task}": f"{task} --num-envs {count}"
    for count, task in (
        (256, "CartPole-v1"),
        (64, "CheetahRun-v1"),
        (64, "WalkerWalk-v1"),
        (16, "HalfCheetah-v5"),
        (64, "HalfCheetah-v5"),
        (16, "Hopper-v5"),
        (16, "Ant-v5"),
        (16, "Humanoid-v5"),
        (16, "Breakout-v5"),
        (16, "Pong-v5"),
        (8, "Basic-v1"),
    )
} | {
    f"16 {task}, with a policy of 2 ms": f"{task} --num-envs 16 --policy-seconds 0.002"
    for task in ("Ant-v5", "Breakout-v5")
}


def rate(reports, name):
    return statistics.median(report["results"][name]["steps_per_second"] for report in reports)


def ratios(reports, ours, theirs):
    return [report["results"][ours]["times"][theirs] for report in reports]


def spread(reports, ours, theirs):
    each = ratios(reports, ours, theirs)
    digits = 2 if min(each) >= 0.05 else 3
    return "{1:.{0}f} ({2:.{0}f}-{3:.{0}f})".format(
        digits, statistics.median(each), min(each), max(each)
    )


def better_mode(reports, library):
    return max((f"{library} sync", f"{library} async"), key=lambda name: rate(reports, name))


def gymnasium_cells(reports):
    peers = ("limit", "Gymnasium Async", "Gymnasium Sync")
    return f"{rate(reports, 'vecenv'):,.0f}", *(spread(reports, "vecenv", peer) for peer in peers)


def pool_cells(reports):
    return spread(reports, "vecenv Pool", "limit"), spread(reports, "vecenv", "limit")


def envpool_cells(reports):
    ours, theirs = better_mode(reports, "vecenv.envpool"), better_mode(reports, "EnvPool")
    atari = "ale-py sync" in reports[0]["results"]
    return (
        f"{rate(reports, ours):,.0f} ({ours.split()[1]})",
        spread(reports, ours, theirs),
        spread(reports, "vecenv.envpool sync", "EnvPool sync"),
        spread(reports, ours, better_mode(reports, "ale-py")) if atari else "",
    )


def policy_cells(reports):
    return (
        f"{rate(reports, 'vecenv'):,.0f}",
        spread(reports, "vecenv", "Gymnasium Sync"),
        spread(reports, "vecenv", "Gymnasium Async"),
        spread(reports, "vecenv num_workers=0", "Gymnasium Sync"),
    )


def family_cells(reports):
    ours = "vecenv.envpool sync"
    return f"{rate(reports, ours):,.0f}", spread(reports, ours, "EnvPool sync")


class Table(NamedTuple):
    rows: dict[str, str]
    """Each row's label, and its arguments for `vecenv bench`."""
    options: str
    """The arguments that all rows share."""
    cells: Callable
    headings: str


WITH_POLICY = (
    "--torch-policy --peers sync,async,no-workers",
    policy_cells,
    "Steps/s | x Gymnasium Sync | x Gymnasium Async | `num_workers=0`, x Sync",
)
TABLES = {
    "policy": Table(POLICY, *WITH_POLICY),
    "crowded": Table(CROWDED, *WITH_POLICY),
    "gymnasium": Table(
        GYMNASIUM,
        "--peers limit,sync,async",
        gymnasium_cells,
        "Steps/s | x the limit | x Gymnasium Async | x Gymnasium Sync",
    ),
    "pool": Table(
        POOL, "--peers limit", pool_cells, "`Pool`, x the limit | `AsyncVectorEnv`, x the limit"
    ),
    "envpool": Table(
        ENVPOOL,
        "--peers envpool,ale",
        envpool_cells,
        "Steps/s (better mode) | x EnvPool | x EnvPool, both sync | x ale-py's vector env",
    ),
    "families": Table(FAMILIES, "--peers envpool", family_cells, "Steps/s | x EnvPool, both sync"),
}


@contextlib.contextmanager
def busy_cores():
    """A process that computes without end on each CPU."""
    with contextlib.ExitStack() as stack:
        for cpu in os.sched_getaffinity(0):
            code = f"import os\nos.sched_setaffinity(0, [{cpu}])\nwhile True: pass"
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", code])).kill)
        yield


def run_bench(name, label):
    """One report of one row."""
    table = TABLES[name]
    venv = ".venv-nle" if "NetHack" in label else ".venv-pools" if name == "families" else ".venv"
    arguments = f"-m vecenv bench {table.rows[label]} {table.options} {METHOD}".split()
    with busy_cores() if name == "crowded" else contextlib.nullcontext():
        output = subprocess.check_output([ROOT / venv / "bin/python", *arguments], cwd=ROOT)
    return json.loads(output)


def measure(name, labels, runs):
    """The reports of each row. A row's runs are apart in time, to share no slow period."""
    reports = {label: [] for label in labels}
    for label in labels * runs:
        reports[label].append(run_bench(name, label))
    return reports


def results_of(name):
    return ROOT / "benchmarks/results" / f"{name}.jsonl"


def load(name):
    """The stored reports of each row that has any."""
    path = results_of(name)
    stored = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    bench.add_arguments(parser := argparse.ArgumentParser())
    fields, reports = ("env", "num_envs", "batch_size", "policy_seconds"), {}
    for label, arguments in TABLES[name].rows.items():
        row = vars(parser.parse_args(arguments.split()))
        reports[label] = [each for each in stored if all(each[f] == row[f] for f in fields)]
    return {label: found for label, found in reports.items() if found}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--rows", default="", metavar="TEXT", help="only labels that contain this")
    option = parser.add_mutually_exclusive_group().add_argument
    option("--measure", action="store_true", help="replace the rows' stored reports first")
    option("--quick", action="store_true", help="measure one run of each row, and store nothing")
    args = parser.parse_args()
    for name in args.tables:
        table, reports = TABLES[name], load(name)
        if not (labels := [label for label in table.rows if args.rows in label]):
            parser.error(f"no row of {name} has {args.rows!r}; its rows are {list(table.rows)}")
        if args.measure or args.quick:
            reports |= measure(name, labels, RUNS if args.measure else 1)
        if args.measure:
            lines = (json.dumps(report) + "\n" for row in reports.values() for report in row)
            results_of(name).write_text("".join(lines))
        print(f"| Envs | {table.headings} |")
        for label in labels:
            cells = table.cells(reports[label]) if label in reports else ["not measured"]
            print("|", " | ".join([label, *cells]), "|")
        print(flush=True)


if __name__ == "__main__":
    main()
