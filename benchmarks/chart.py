"""Draw what changing the import gives, from the stored reports: `python -m benchmarks.chart`."""

import statistics

import matplotlib.pyplot as plt

from benchmarks.tables import ROOT, better_mode, load, ratios


def over_gymnasium(reports):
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
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
    draw(left, "gymnasium", over_gymnasium, "From Gymnasium's AsyncVectorEnv")
    draw(right, "envpool", over_envpool, "From EnvPool")
    machine = next(iter(load("gymnasium").values()))[0]["machine"]
    figure.supxlabel(
        f"Steps per second after changing the import, on {machine['cores']} cores "
        f"({machine['processor']}). Each side has its own logarithmic scale.",
        fontsize="medium",
    )
    figure.savefig(ROOT / "docs/images/import.png", dpi=100)


if __name__ == "__main__":
    main()
