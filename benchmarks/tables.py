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
METHOD = "--rounds 9 --seconds 0.25 --json"
MUJOCO = ("HalfCheetah", "Hopper", "Ant", "Humanoid")
TABLES = {
    "gymnasium": (
        "limit,sync,async",
        "CartPole-v1 --num-envs 8",
        "CartPole-v1 --num-envs 64",
        "HalfCheetah-v5 --num-envs 16",
        "benchmarks.workloads:cleanrl_mujoco --num-envs 16",
        "Ant-v5 --num-envs 16",
        "benchmarks.workloads:breakout --num-envs 16",
        "benchmarks.workloads:cleanrl_breakout --num-envs 16",
        "NetHackScore-v0 --num-envs 16",
        "VizdoomBasic-v1 --num-envs 8",
    ),
    "pool": (
        "limit",
        "Ant-v5 --num-envs 16 --batch-size 8",
        "Ant-v5 --num-envs 64 --batch-size 32",
        "benchmarks.workloads:breakout --num-envs 16 --batch-size 8",
        "CartPole-v1 --num-envs 256 --batch-size 128",
        "benchmarks.workloads:rare_slow_steps --num-envs 32 --batch-size 8",
    ),
    "envpool": (
        "envpool,ale",
        *(f"{task}-v5 --num-envs 16" for task in (*MUJOCO, "Breakout", "Pong")),
        "CartPole-v1 --num-envs 4096",
    ),
}


def measure(table, path):
    """The runs of a row are minutes apart, so that they don't share a slow spell of the machine."""
    peers, *rows = TABLES[table]
    lines = []
    for row in rows * RUNS:
        python = ROOT / (".venv-nle" if "NetHack" in row else ".venv") / "bin/python"
        command = [python, *f"-m vecenv bench {row} --peers {peers} {METHOD}".split()]
        output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        lines.append(json.dumps(json.loads(output)) + "\n")
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(lines))


def load(path):
    """The reports of each row."""
    rows = {}
    for report in map(json.loads, path.read_text().splitlines()):
        rows.setdefault(f"{report['env']} x{report['num_envs']}", []).append(report)
    return rows


def spread(ratios):
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def show(rows):
    for row, reports in rows.items():
        print(row)
        names = reports[0]["results"]
        peers = [name for name in names if not name.startswith("vecenv")]
        for name in names:
            runs = [report["results"][name] for report in reports]
            rate = statistics.median(run["steps_per_second"] for run in runs)
            ratios = [
                f"{spread([run['times'][peer] for run in runs])} x {peer}"
                for peer in peers
                if name not in peers
            ]
            print(f"  {name:22}{rate:11,.0f} steps/s   {', '.join(ratios)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--measure", action="store_true", help="replace the stored reports first")
    args = parser.parse_args()
    for table in args.tables:
        path = ROOT / "benchmarks/results" / f"{table}.jsonl"
        if args.measure:
            measure(table, path)
        show(load(path))


if __name__ == "__main__":
    main()
