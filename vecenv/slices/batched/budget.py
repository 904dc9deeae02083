"""Keeps batching from costing more than it saves, however often the envs change."""

_RESERVE = 10  # How many times in a row the envs may be examined.
_WASTE = 0.01  # The share of a plain step's time that may go to trying again.


class Budget:
    """The microseconds that batching has saved, less those that it has cost.

    They are estimates and not timings, so a run takes the same path each time.
    """

    def __init__(self, examination: float) -> None:
        """`examination` is what it costs to find the envs' batched forms."""
        self._examination = examination
        self._balance = self._most = _RESERVE * examination
        self._suspended = False

    def allows_batching(self) -> bool:
        """Once the balance is spent, batching waits until a run of steps is paid for.

        Single batched steps among plain ones find the caches cold, and cost more than estimated.
        """
        self._suspended = self._balance <= (self._examination / 4 if self._suspended else 0)
        return not self._suspended

    def pay_for_examination(self) -> bool:
        """Spend the cost of one examination. Returns False instead if too little has been saved."""
        if self._balance <= self._examination:
            return False
        self._balance -= self._examination
        return True

    def add(self, saved: float) -> None:
        if saved < 0 or self._balance < self._most:
            self._balance += saved

    def note_plain_step(self, cost: float) -> None:
        """Set aside a small share of a plain step's cost, for trying batching again."""
        self.add(_WASTE * cost)
