"""The slice that steps known envs as a batch, and hands any others to a `PlainSlice`."""

import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from time import perf_counter

from gymnasium.vector import AutoresetMode
from numpy import ndarray

from vecenv.shm.messages import Call, Reset
from vecenv.shm.writer import ResultWriter
from vecenv.slices.batched.batch import Batch, Column
from vecenv.slices.batched.budget import Budget
from vecenv.slices.batched.forms import Recogniser
from vecenv.slices.batched.layer import Unbatchable
from vecenv.slices.batched.results import BatchWriter
from vecenv.slices.batched.stack import Stack, require_a_chance
from vecenv.slices.plain import PlainSlice
from vecenv.slices.protocol import Context
from vecenv.storage.log import note_actions

logger = logging.getLogger("vecenv")

# In microseconds:
_EXAMINATION = 200.0  # To find the batched forms of one env.
_PLAIN_STEP = 10.0  # The least that an env's step takes on the plain path.


class BatchedSlice:
    """A `Slice` that steps in batches. The envs are real, keep all state, and reset themselves.

    So the plain slice can take any step: an env's first, one of too few envs, or those that follow
    a change until the envs have been examined again.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._plain = context, PlainSlice(context)
        self._envs = self._plain.envs
        self._stack: Stack | None = None
        self._budget = Budget(_EXAMINATION * (2 + len(context.ids)))
        self._examined_at = -1
        """The value of `Envs.changes` when the envs were last examined."""
        self._examination_due = False
        """Whether there is no stack, and an examination might give one."""
        self._may_change = False
        """Whether the envs have had a stack, and can change without a call into them."""
        self._reported: tuple[str, str] | None = None
        self._unsettled = False
        """Whether a batched step has left work undone that `Stack.settle` completes."""
        self._unreviewed = False
        """Whether a call has reached the envs since the stack last checked them."""
        self._was_reset = False

    def build(self) -> None:
        self._plain.build()
        self._update()

    def attach(self, out: ResultWriter, mode: AutoresetMode) -> None:
        self._plain.attach(out, mode)
        self._out, self._episodes = out, self._plain.episodes
        self._writer = BatchWriter(out)

    def reset(self, arguments: Reset) -> None:
        self._plain.reset(arguments)
        if self._stack:
            self._stack.note_real_code()
        if not self._was_reset:  # Wrappers often set up their attributes in their first reset.
            self._was_reset = True
            self._note_change(sharing=True)

    def repeat(self, ids: Iterable[int]) -> None:
        self._settle_observations()
        self._plain.repeat(ids)

    def call(self, message: Call) -> None:
        self._settle()
        self._plain.call(message)
        self._note_change(sharing=bool(message.setting))
        self._update()  # Now, so that the reply says how the envs will be stepped.

    def save(self, message: Call) -> None:
        self._settle_observations()
        self._plain.save(message)

    def load(self, message: Call) -> None:
        self._settle()
        self._plain.load(message)
        if message.purpose == "load":
            self._note_change()

    def close(self, stuck: int | None = None) -> None:
        self._settle()
        self._plain.close(stuck)

    def _settle(self) -> None:
        """Bring the real envs up to date. Call this before other code can read them."""
        if self._stack is not None and self._unsettled:
            self._stack.settle()
        self._unsettled = False

    def _settle_observations(self) -> None:
        """`_settle`, and replace each batch in `Episodes.last` with the env's observation."""
        self._settle()
        last = self._episodes.last
        for env, batch in last.items():
            if type(batch) is Batch:
                last[env] = batch.observations[batch.row(env)]

    def _note_change(self, sharing: bool = False) -> None:
        """Note that other code has run. With `sharing`, it may have given envs a common object."""
        self._examination_due, self._unreviewed = self._stack is None, self._stack is not None
        if sharing and self._stack and self._stack.has_user_code:
            unaffordable = not self._budget.pay_for_examination()
            self._stack.watcher.outdated |= unaffordable or self._stack.has_begun_to_share()

    def _update(self) -> None:
        """Bring the stack up to date with the envs, as far as the budget allows."""
        stack, rebuilt = self._stack, self._examined_at != self._envs.changes
        if stack and self._unreviewed and not rebuilt and self._budget.allows_batching():
            self._budget.add(-stack.review_cost)
            self._unreviewed = False
            stack.review()
        if rebuilt or (stack and stack.watcher.outdated):
            self._settle()
            self._stack, self._examination_due, self._examined_at = None, True, self._envs.changes
            self._unreviewed = False
        if self._examination_due and (self._budget.pay_for_examination() or rebuilt):
            self._examine()
        elif stack and not self._stack:
            self._report("plain", "the envs change too often for batching to pay")

    def _examine(self) -> None:
        ids, instances, recogniser = self._context.ids, self._envs.instances, Recogniser()
        try:
            if len(instances) < len(ids):
                raise Unbatchable("an env could not be built")
            envs = {env: instances[env] for env in ids}
            require_a_chance(envs[ids.start], len(ids))
            # One env first: after `vars` of an object, Python is slower at its attributes.
            for some in ({ids.start: envs[ids.start]}, envs):
                stack = Stack(some, recogniser, exposed=not self._context.in_worker)
                stack.require_gain(len(ids))
        except Unbatchable as reason:
            self._examination_due = self._may_change
            self._report("plain", str(reason))
        else:
            self._stack, self._examination_due, self._may_change = (
                stack,
                False,
                stack.watcher.always,
            )
            self._report(stack.kind, "")
        if recogniser.news and ids.start == 0 and not self._context.job.restarts:
            _warn_once("; ".join(recogniser.news))

    def _report(self, kind: str, reason: str) -> None:
        if self._reported != (kind, reason):
            reply = self._context.outbox.open()
            self._reported = reply.kind, reply.reason = kind, reason

    def _stack_for(self, ids: Sequence[int]) -> Stack | None:
        """The stack that steps these envs, or None if the plain slice must."""
        stack = self._stack
        outdated = stack.watcher.outdated if stack else self._examination_due
        if outdated or self._unreviewed or self._examined_at != self._envs.changes:
            self._update()
            stack = self._stack
        if (
            stack
            and len(ids) >= stack.fewest
            and self._budget.allows_batching()
            and stack.ready(ids)
        ):
            return stack
        if stack:
            stack.note_real_code()
        self._budget.note_plain_step(len(ids) * (_PLAIN_STEP + (stack.saving if stack else 0)))
        return None

    def step(self, ids: Sequence[int], actions: Column) -> None:
        # Envs that cannot be batched do without the budget, which costs 2% with a few CartPoles.
        settled = not self._examination_due and self._examined_at == self._envs.changes
        stack = None if settled and self._stack is None else self._stack_for(ids)
        if stack is None:
            self._plain.step(ids, actions)
        elif stack.why_in_turn and len(ids) > 1:
            for k in range(len(ids)):
                self.step(ids[k : k + 1], actions[k : k + 1])
        else:
            self._step_together(stack, ids, actions)

    def step_timed(self, ids: Sequence[int], actions: Column) -> None:
        plain, stack = self._plain, self._stack_for(ids)
        if stack is None:
            plain.step_timed(ids, actions)
        elif stack.why_in_turn and len(ids) > 1:
            for k in range(len(ids)):
                self.step_timed(ids[k : k + 1], actions[k : k + 1])
        else:
            own: dict[int, float] = defaultdict(float)
            resetting, start = plain.reset_seconds, perf_counter()
            if stepped := self._step_together(stack, ids, actions, own):
                taken = perf_counter() - start - plain.reset_seconds + resetting
                self._note_times(stepped, taken - sum(own.values()), own)

    def _note_times(self, ids: Sequence[int], shared: float, own: dict[int, float]) -> None:
        """Charge each env an equal part of `shared`, and its own custom wrappers' seconds."""
        if not own:
            self._out.share_step_time(ids, shared)
        for env in ids if own else ():
            self._out.step_time(env, shared / len(ids) + own[env])

    def _step_together(
        self,
        stack: Stack,
        ids: Sequence[int],
        actions: Column,
        seconds: dict[int, float] | None = None,
    ) -> Sequence[int]:
        """Step these envs or reset those that are due, and return the ones that stepped."""
        batch = Batch(ids, actions, self._context.words, {})
        batch.seconds = seconds
        if due := self._episodes.due:
            mine = due if len(ids) == len(self._context.ids) else due.keys() & ids
            if done := [*filter(self._plain.do_what_is_due, sorted(mine))]:
                batch.leave_out(done)
                if stack.has_user_code:
                    stack.note_real_code()
                    if batch.ids and not stack.ready(batch.ids):
                        self._plain.step(batch.ids, batch.actions)
                        return batch.ids
                if not batch.ids:
                    return ()
        if self._context.job.log_dir is not None:
            self._record(batch.ids, batch.actions)
        self._unsettled = True
        self._budget.add(stack.step(batch))
        if batch.ids:
            self._writer.write(batch)
            # The batch stands for its observations: taking their rows would cost more.
            self._episodes.last.update(zip(batch.ids, itertools.repeat(batch)))
        if batch.terminated or batch.truncated:
            self._end_episodes(batch)
            stack.note_real_code()
        for env, error in sorted(batch.errors.items()) if batch.errors else ():
            self._plain.step_failed(env, error)
        return batch.ids

    def _record(self, ids: Sequence[int], actions: Column) -> None:
        recorders = [self._envs.runners[env] for env in ids]
        if type(actions) is ndarray and actions.dtype.kind in "iuf":
            note_actions(recorders, actions)
        else:
            for recorder, action in zip(recorders, actions, strict=True):
                recorder.note_action(action)

    def _end_episodes(self, batch: Batch) -> None:
        episodes = self._episodes
        ended = sorted(batch.terminated | batch.truncated)
        for env in ended:
            try:
                if episodes.same_step:
                    row = batch.row(env)
                    self._out.final(env, batch.observations[row], batch.info(row))
                episodes.flag_end(env, env in batch.terminated, env in batch.truncated)
            except Exception as error:
                batch.errors[env] = error
        if episodes.same_step:
            for env in ended:  # Only now, so that a crash in a reset loses no ending.
                if env not in batch.errors:
                    self._plain.start_episode(env)


@functools.cache
def _warn_once(news: str) -> None:
    logger.warning(
        "%s. Results stay the same, but steps are slower until a release of vecenv knows it.", news
    )
