"""Draw vecenv against EnvPool from `vecenv bench` reports, one a line, and print the ratios.

python -m benchmarks.chart benchmarks/results/envpool.jsonl --out docs/images/envpool.png
"""

import argparse
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.tables import load, spread


def best(reports, prefix, sync_only):
    """The library's fastest mode, and its steps a second."""
    rates = {
        name: statistics.median(report["results"][name]["steps_per_second"] for report in reports)
        for name in reports[0]["results"]
        if name.startswith(prefix) and not (sync_only and name.endswith(("async", "Pool")))
    }
    return max(rates.items(), key=lambda item: item[1])


def compare(row, reports, sync_only):
    (ours, our_rate), (theirs, their_rate) = (
        best(reports, prefix, sync_only) for prefix in ("vecenv", "EnvPool")
    )
    ratios = [report["results"][ours]["times"][theirs] for report in reports]
    print(f"  {row}: {our_rate:,.0f} ({ours}), {their_rate:,.0f} ({theirs}), {spread(ratios)}")
    return statistics.median(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reports", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    rows = load(args.reports)

    figure, axes = plt.subplots(figsize=(7.5, 1.2 + 0.55 * len(rows)), layout="constrained")
    for sync_only, shift, label in ((False, -0.2, "better mode of each"), (True, 0.2, "both sync")):
        print(label)
        ratios = [compare(row, reports, sync_only) for row, reports in rows.items()]
        places = [row + shift for row in range(len(rows))]
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], 0.38, left=1, label=label)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"], minor=False)
    axes.minorticks_off()
    axes.set_xlim(0.7, 1.4 * axes.get_xlim()[1])
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    machine = next(iter(rows.values()))[0]["machine"]
    axes.set_xlabel(f"steps a second, as a multiple of EnvPool {machine['versions']['envpool']}'s")
    axes.set_title(f"vecenv on {machine['cores']} cores ({machine['processor']})")
    axes.legend()
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
