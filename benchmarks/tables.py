"""The tables of docs/performance.md: `python -m benchmarks.tables [--measure] TABLE...`.

Each row is three runs of `vecenv bench`, whose reports are kept in benchmarks/results/, one a line.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent
RUNS = 3
METHOD = "--rounds 7 --seconds 0.2 --json"
OWN = "benchmarks.workloads:"

GYMNASIUM = {
    "8 CartPole-v1": "CartPole-v1 --num-envs 8",
    "64 CartPole-v1": "CartPole-v1 --num-envs 64",
    "16 HalfCheetah-v5": "HalfCheetah-v5 --num-envs 16",
    "16 HalfCheetah-v4, CleanRL's stack": f"{OWN}cleanrl_mujoco --num-envs 16",
    "16 Ant-v5": "Ant-v5 --num-envs 16",
    "16 Breakout": f"{OWN}breakout --num-envs 16",
    "16 Breakout, CleanRL's stack": f"{OWN}cleanrl_breakout --num-envs 16",
    "16 NetHackScore-v0": "NetHackScore-v0 --num-envs 16",
    "8 VizdoomBasic-v1": "VizdoomBasic-v1 --num-envs 8",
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
    return f"{statistics.median(each):.2f} ({min(each):.2f}-{max(each):.2f})"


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


TABLES = {
    "gymnasium": (GYMNASIUM, "limit,sync,async", gymnasium_cells),
    "pool": (POOL, "limit", pool_cells),
    "envpool": (ENVPOOL, "envpool,ale", envpool_cells),
}


def results_of(table):
    return ROOT / "benchmarks/results" / f"{table}.jsonl"


def measure(table):
    """The runs of a row are minutes apart, so that they don't share a slow spell of the machine."""
    rows, peers, _ = TABLES[table]
    lines = []
    for row in [*rows.values()] * RUNS:
        python = ROOT / (".venv-nle" if "NetHack" in row else ".venv") / "bin/python"
        command = [python, *f"-m vecenv bench {row} --peers {peers} {METHOD}".split()]
        output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        lines.append(json.dumps(json.loads(output)) + "\n")
    results_of(table).write_text("".join(lines))


def load(table):
    """The reports of each row."""
    rows = TABLES[table][0]
    reports = [json.loads(line) for line in results_of(table).read_text().splitlines()]
    return {label: reports[k :: len(rows)] for k, label in enumerate(rows)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--measure", action="store_true", help="replace the stored reports first")
    args = parser.parse_args()
    for table in args.tables:
        if args.measure:
            measure(table)
        cells = TABLES[table][2]
        for label, reports in load(table).items():
            print("|", " | ".join([label, *cells(reports)]), "|")
        print(flush=True)


if __name__ == "__main__":
    main()
