"""How much of the recent traffic is prefills long enough to interfere with running requests."""

from policies.predict.busy_share import BusyShare

# Both in TPOT targets.
_HARMLESS = 10
_MEMORY = 2000


class LongPrefills:
    def __init__(self) -> None:
        self._busy = BusyShare()

    def busy_backends(self, now: float) -> float:
        """The mean number of backends that are past the harmless part of a prefill."""
        return self._busy.at(now)

    def note(self, prefill_s: float, tpot_budget_s: float, now: float) -> None:
        if (excess_s := prefill_s - _HARMLESS * tpot_budget_s) > 0:
            self._busy.add(excess_s, now, _MEMORY * tpot_budget_s)
