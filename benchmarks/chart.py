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
    colours = ["tab:blue" if gain >= 1 else "tab:red" for gain in gains.values()]
    axes.barh([*gains], [gain - 1 for gain in gains.values()], left=1, color=colours)
    for row, gain in enumerate(gains.values()):
        axes.text(max(gain, 1), row, f" {gain:.2f}x", va="center")
    axes.set(xscale="log", title=title, xticks=[])
    low, high = min(1, *gains.values()), max(gains.values())
    axes.set_xlim(low, high * (high / low) ** 0.3)
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=1)
    axes.spines[:].set_visible(False)
    axes.tick_params(left=False)
    axes.invert_yaxis()


def main():
    figure, (top, bottom) = plt.subplots(2, 2, figsize=(10, 6.4), layout="constrained")
    draw(top[0], "gymnasium", over_sync, "From SyncVectorEnv")
    draw(top[1], "gymnasium", over_async, "From AsyncVectorEnv")
    draw(bottom[0], "policy", over_sync, "From SyncVectorEnv, with a policy")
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
