"""The experiments of `check`, and what follows from each."""

import functools
import itertools
from collections.abc import Callable, Iterator

from gymnasium import Env

from vecenv.slices.joint import make_joint
from vecenv.tools.checking.findings import NOT_REACHED, Finding, Findings
from vecenv.tools.checking.probe import Breakdown, Event, Probe, probing, step_for_real
from vecenv.tools.checking.resumption import judge_resumption
from vecenv.validation import MOST_REPEATS, positive_seconds, whole_number

_SEED, _OTHER_SEED = 1, 2
_EPISODES = 10  # About this many short ones follow the first, since state often leaks at a reset.

_OWN_PROCESS = (
    "Give each env its own process, with num_workers equal to the number of envs. Or move the "
    "shared state (globals, class attributes, a GL context) into the instance."
)
_USE_THE_SEED = (
    "Call super().reset(seed=seed), draw every random number from self.np_random, and seed the "
    "simulator from it at each reset."
)

Trace = list[tuple[str, Event]]
"""Each event of a run, with words for when it came."""


def check(env_fn: Callable[[], Env], *, steps: int = 300, timeout: float = 60.0) -> Findings:
    """Play an env at random in child processes, and report what would go wrong in a vector env.

    Results are observations, rewards and flags, and every tenth frame if the `render_mode` is
    "rgb_array" or "depth_array". Infos are not compared, since they often hold times. Resuming, and
    a run in a real vector env, are tried only if nothing else is wrong.

    Args:
        env_fn: Builds one Gymnasium or PettingZoo env.
        steps: The number of resets and steps in each run.
        timeout: The seconds after which a call into the env counts as a hang.

    Returns:
        A finding for each question. Whatever the env does is a finding, and raises nothing here.
    """
    if not callable(env_fn):
        raise TypeError(f"env_fn must be a function that builds an env; found {env_fn!r}.")
    env_fn = functools.partial(make_joint, env_fn, required=False)
    return _Check(
        env_fn, whole_number("steps", steps, 2, MOST_REPEATS), positive_seconds("timeout", timeout)
    ).run()


class _Check:
    def __init__(self, env_fn: Callable[[], Env], steps: int, timeout: float) -> None:
        self._steps = steps
        self._fresh_process = functools.partial(probing, env_fn, timeout)
        self._step_for_real = functools.partial(step_for_real, env_fn, steps, timeout)
        self._judge_resumption = functools.partial(judge_resumption, env_fn, steps, timeout)
        self._misfit: str | None = None
        self._observed = 0

    def run(self) -> Findings:
        runs = Finding("ok", f"It was built, played for {self._steps} steps and closed.")
        seed = sibling = processes = path = resumes = NOT_REACHED
        try:
            with self._fresh_process() as probe:
                advice = probe.add_instance()
                path = Finding("ok", probe.do("path", 0))
                playing = self._play(probe, 0, _SEED)
                first, sign = [next(playing)], probe.do("sign")  # As in a worker, after one reset.
                first += playing
                reseeded = list(self._play(probe, 0, _SEED))
                probe.do("close", 0)
                processes = _judge_processes(probe.do("survey"))
            repeated = self._alone(_SEED)
            seed = _judge_seed(first, repeated, reseeded, advice)
            alone = None if _difference(first, repeated) else (first, self._alone(_OTHER_SEED))
            sibling = _with_sign(self._beside_a_sibling(alone), sign)
            if not self._misfit and all(each.status == "ok" for each in (seed, sibling, processes)):
                self._step_for_real()
                resumes = self._judge_resumption()
        except Breakdown as breakdown:
            runs = Finding("fault", str(breakdown), breakdown.remedy)
        return Findings(runs, seed, sibling, self._judge_observations(), processes, path, resumes)

    def _play(self, probe: Probe, player: int, seed: int) -> Iterator[tuple[str, Event]]:
        """Play one instance, and yield each event. As in a vector env, only one reset is seeded."""
        episode = step = 0
        for _ in range(self._steps):
            if step:
                when, event = f"step {step} of episode {episode}", probe.do("step", player)
            else:
                episode += 1
                given = seed if episode == 1 else None
                when, event = f"reset {episode}", probe.do("reset", player, given)
            # The first episode may take half of the run, to reach later parts of the env.
            limit = max(self._steps // (2 if episode == 1 else 2 * _EPISODES), 1)
            step = 0 if event.ended or step >= limit else step + 1
            self._observed += 1
            if event.misfit and not self._misfit:
                self._misfit = f"At {when}, {event.misfit}."
            yield when, event

    def _alone(self, seed: int) -> Trace:
        with self._fresh_process() as probe:
            probe.add_instance()
            trace = list(self._play(probe, 0, seed))
            probe.do("close", 0)
        return trace

    def _beside_a_sibling(self, alone: tuple[Trace, Trace] | None) -> Finding:
        try:
            with self._fresh_process() as probe:
                for _ in range(2):
                    probe.add_instance()
                one, other = self._play(probe, 0, _SEED), self._play(probe, 1, _OTHER_SEED)
                turns = list(itertools.islice(zip(one, other, strict=True), 9 * self._steps // 10))
                probe.do("close", 1)  # This must not take away what the first still needs.
                beside = ([turn[0] for turn in turns] + list(one), [turn[1] for turn in turns])
                probe.do("close", 0)
        except Breakdown as breakdown:
            return Finding("fault", f"It runs alone, but not as two. {breakdown}", _OWN_PROCESS)
        if alone is None:
            return Finding(
                "unknown",
                "Two ran in one process, but only a reproducible env can be compared with itself.",
            )
        for name, own, shared in zip(("first", "second"), alone, beside, strict=True):
            if difference := _difference(own, shared):
                detail = f"The {name} of two in one process does not do as it does alone"
                return Finding("fault", f"{detail}: {difference}.", _OWN_PROCESS)
        return Finding("ok", "Two in one process each do exactly as they do alone.")

    def _judge_observations(self) -> Finding:
        if self._misfit:
            remedy = "Mend observation_space, or cast and clip the observation to it."
            return Finding("fault", self._misfit, remedy)
        if not self._observed:
            return NOT_REACHED
        return Finding("ok", f"All {self._observed:,} were in the observation space.")


def _judge_seed(first: Trace, repeated: Trace, reseeded: Trace, advice: str | None) -> Finding:
    if difference := _difference(first, repeated):
        at_once = first[0][1].parts != repeated[0][1].parts
        headline = "The seed is ineffective" if at_once else "The seed does not fix the whole run"
        detail = f"{headline}: in two processes with the same seed and actions, {difference}."
        return Finding("fault", detail, advice or _USE_THE_SEED)
    if difference := _difference(first, reseeded):
        return Finding(
            "fault",
            f"A new env is reproducible, but a used one, seeded again, is not: {difference}.",
            "Have reset() set up all state, so that nothing carries over from earlier episodes.",
        )
    return Finding("ok", "One seed gives one run, in a new process and in a used env.")


def _with_sign(sibling: Finding, sign: str | None) -> Finding:
    if sign is None:
        return sibling
    default = f"It {sign}, so each env gets a process of its own unless you pass num_workers."
    return sibling._replace(detail=f"{sibling.detail}\n{default}")


def _judge_processes(commands: list[str]) -> Finding:
    if not commands:
        return Finding("ok", "close() left none running.")
    return Finding(
        "fault",
        "\n  ".join([f"close() left {len(commands)} running:", *commands[:4]]),
        "End them in close(), and wait for them. vecenv kills what is left when it closes, but a "
        "killed simulator may leave files behind.",
    )


def _difference(expected: Trace, found: Trace) -> str | None:
    for (when, a), (_, b) in zip(expected, found, strict=False):
        for name in {**a.parts, **b.parts}:
            if a.parts.get(name) != b.parts.get(name):
                return f"{name} differs at {when}"
    return None
