"""How long a decode backend takes to pull a prompt's KV blocks, and what it is yet to pull."""

from dataclasses import dataclass

_KEPT_PER_SAMPLE = 0.8
# A link that is shunned as slow gives no samples, so it slowly gets the benefit of the doubt.
_HALF_LIFE_S = 120.0


@dataclass(slots=True)
class TransferCost:
    """The fleet's time to transfer a token. It is 0 with no sample, so that one gets tried."""

    seconds: float = 0.0
    tokens: float = 0.0
    learnt_at: float = 0.0

    def token_s(self, now: float) -> float:
        if not self.tokens:
            return 0.0
        doubt: float = 0.5 ** ((now - self.learnt_at) / _HALF_LIFE_S)
        return doubt * self.seconds / self.tokens

    def learn(self, tokens: float, seconds: float, now: float) -> None:
        self.seconds = self.seconds * _KEPT_PER_SAMPLE + seconds
        self.tokens = self.tokens * _KEPT_PER_SAMPLE + tokens
        self.learnt_at = now


@dataclass(slots=True)
class Inbound:
    """The split requests that have room reserved on one backend, and have not arrived yet."""

    cost: TransferCost
    num_requests: int = 0
    tokens: int = 0
    """Those of their prompts that it has to pull."""
    last_arrival_at: float = 0.0

    def transfer_s(self, tokens: int, now: float) -> float:
        """The time of a transfer, if half of the other inbound tokens go first on the link."""
        return (tokens + self.tokens / 2) * self.cost.token_s(now)
