"""What `tune` found, and what may be concluded from it."""

import dataclasses
import math
import statistics
from typing import NamedTuple

from vecenv.evaluation import students_t
from vecenv.monitor.stats import table
from vecenv.tools.tuning.configs import Config

# Two starts of the same config differ by about this much, which no number of rounds averages out.
_NEGLIGIBLE = 0.03


class Trial(NamedTuple):
    """The measurements of one config."""

    config: Config
    rounds: list[float]
    """Env steps a second, in each round."""
    finalist: bool
    """Whether it was one of the best few, which took turns and so can be compared in pairs."""

    @property
    def steps_per_second(self) -> float:
        return statistics.median(self.rounds)

    def clearly_beats(self, other: "Trial") -> bool:
        """Whether the lead over another finalist is more than the scatter of the rounds allows."""
        leads = [math.log(a / b) for a, b in zip(self.rounds, other.rounds, strict=False)]
        if len(leads) < 2:
            return False
        doubt = students_t(len(leads) - 1) * statistics.stdev(leads) / math.sqrt(len(leads))
        return statistics.mean(leads) > max(doubt, _NEGLIGIBLE)


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """The result of `tune`. It prints as a ranked table, a verdict and the line of code to use."""

    trials: list[Trial]
    """The finalists, then the others; each by falling speed."""
    default: Config
    failures: dict[Config, str] = dataclasses.field(default_factory=dict)
    """The configs that could not run, and why."""
    env_fn_code: str = "env_fn"

    @property
    def tied(self) -> list[Trial]:
        """The fastest, and the finalists that it does not clearly beat."""
        first, *others = self.trials
        return [first, *(t for t in others if t.finalist and not first.clearly_beats(t))]

    @property
    def winner(self) -> Config | None:
        """The fastest config, or None if it is within the noise of another or had no rival."""
        return self.trials[0].config if len(self.tied) == 1 < len(self.trials) else None

    @property
    def pick(self) -> Config:
        """The winner; or else the simplest of those that are as good as the fastest."""
        floor = (1 - _NEGLIGIBLE) * self.trials[0].steps_per_second
        return min(
            (trial.config for trial in self.tied if trial.steps_per_second >= floor),
            key=lambda c: (c != self.default, bool(c.batch_size), c.num_envs, not c.affinity),
        )

    @property
    def code(self) -> str:
        """The line of Python that builds the envs of `pick`."""
        return self.pick.code(self.env_fn_code)

    def __repr__(self) -> str:
        headings = ("", "envs", "workers", "affinity", "batch", "steps/s", "range", "rounds", "")
        rows = [self._row(rank, trial) for rank, trial in enumerate(self.trials, 1)]
        lines = [table([headings, *rows]), ""]
        lines += [f"Could not run {c.keywords}: {why}" for c, why in self.failures.items()]
        lines += [self._verdict(), f"    {self.code}"]
        if self.pick.batch_size:
            together = next(t.config for t in self.trials if not t.config.batch_size)
            lines += ["If all envs must step together:", f"    {together.code(self.env_fn_code)}"]
        return "\n".join(lines)

    def _row(self, rank: int, trial: Trial) -> tuple[object, ...]:
        envs, workers, affinity, batch = trial.config
        return (
            rank,
            envs,
            workers,
            affinity if workers else "-",
            batch or "all",
            _number(trial.steps_per_second),
            f"{_number(min(trial.rounds))}-{_number(max(trial.rounds))}",
            len(trial.rounds),
            "default" if trial.config == self.default else "",
        )

    def _verdict(self) -> str:
        if len(self.trials) == 1:
            return "No winner: nothing else was measured. Allow more seconds. This is the default:"
        if self.winner:
            return "The winner:"
        ranks = ", ".join(str(self.trials.index(trial) + 1) for trial in self.tied)
        return f"No winner: rows {ranks} are within the noise. This one is as good as any:"


def _number(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
