"""Draw vecenv against EnvPool from `vecenv bench --json` files, and print the same as a table.

python benchmarks/chart.py benchmarks/results/*.json --out docs/images/envpool.png
"""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt


def best(results, prefix, sync_only):
    names = [name for name in results if name.startswith(prefix)]
    names = [name for name in names if not (sync_only and name.endswith(("async", "Pool")))]
    return max(names, key=lambda name: results[name]["steps_per_second"])


def ratios(results, sync_only):
    ours, theirs = best(results, "vecenv", sync_only), best(results, "EnvPool", sync_only)
    rounds = zip(results[ours]["rounds"], results[theirs]["rounds"], strict=True)
    return ours, theirs, [a / b for a, b in rounds]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    reports = [json.loads(path.read_text()) for path in args.files]

    figure, axes = plt.subplots(figsize=(7.5, 1.2 + 0.55 * len(reports)), layout="constrained")
    labels = [f"{report['env']} x{report['num_envs']}" for report in reports]
    for sync_only, shift, label in ((False, -0.2, "better mode of each"), (True, 0.2, "both sync")):
        rows = [ratios(report["results"], sync_only) for report in reports]
        medians = [statistics.median(rounds) for _, _, rounds in rows]
        places = [row + shift for row in range(len(rows))]
        bars = axes.barh(places, [m - 1 for m in medians], 0.38, left=1, label=label)
        axes.bar_label(bars, [f"{median:.2f}" for median in medians], padding=3)
        print(f"{label}:")
        for name, report, (ours, theirs, _), median in zip(
            labels, reports, rows, medians, strict=True
        ):
            rates = [
                f"{report['results'][n]['steps_per_second']:,.0f} ({n})" for n in (ours, theirs)
            ]
            print(f"| {name} | {' | '.join(rates)} | {median:.2f} |")
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"], minor=False)
    axes.minorticks_off()
    axes.margins(x=0.12)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    machine = reports[0]["machine"]
    axes.set_xlabel(f"steps a second, as a multiple of EnvPool {machine['versions']['envpool']}'s")
    axes.set_title(f"vecenv on {machine['cores']} cores ({machine['processor']})")
    axes.legend()
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
