"""Draw what changing the import gives, from the stored reports: `python -m benchmarks.chart`."""

import statistics

import matplotlib.pyplot as plt

from benchmarks.tables import ROOT, better_mode, load, ratios


def over_sync(reports):
    return ratios(reports, "vecenv", "Gymnasium Sync")


def over_async(reports):
    return ratios(reports, "vecenv", "Gymnasium Async")


def over_envpool(reports):
    return ratios(reports, better_mode(reports, "vecenv.envpool"), better_mode(reports, "EnvPool"))


def draw(axes, table, compare, title):
    gains = {
        label: statistics.median(compare(reports))
        for label, reports in load(table).items()
        if not reports[0]["policy_seconds"]
    }
    bars = axes.barh([*gains], [gain - 1 for gain in gains.values()], left=1)
    axes.bar_label(bars, [f"{gain:.3g}x" for gain in gains.values()], padding=3)
    axes.set(xscale="log", title=title, xticks=[])
    low, high = min(1, *gains.values()), max(gains.values())
    margin = (high / low) ** 0.2
    axes.set_xlim(low / margin if low < 1 else 1, high * margin)
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=1)
    axes.spines[:].set_visible(False)
    axes.tick_params(left=False)
    axes.invert_yaxis()


def main():
    figure, (top, bottom) = plt.subplots(2, 2, figsize=(10, 6.4), layout="constrained")
    draw(top[0], "gymnasium", over_sync, "From Gymnasium's SyncVectorEnv")
    draw(top[1], "gymnasium", over_async, "From Gymnasium's AsyncVectorEnv")
    draw(bottom[0], "policy", over_sync, "From SyncVectorEnv, with a torch policy")
    draw(bottom[1], "envpool", over_envpool, "From EnvPool")
    machine = next(iter(load("gymnasium").values()))[0]["machine"]
    figure.supxlabel(
        f"Steps per second after changing the import, on {machine['cores']} cores "
        f"({machine['processor']}). Each panel has its own logarithmic scale.",
        fontsize="medium",
    )
    figure.savefig(ROOT / "docs/images/import.png", dpi=100)


if __name__ == "__main__":
    main()
