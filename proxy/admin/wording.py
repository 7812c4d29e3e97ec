"""Words that the dashboard's verdict and a request's summary share."""

from policies.api import Refusal
from policies.scheduler import waits
from proxy.protocol import errors

TARGET_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "total": "total time"}

_MESSAGES = {
    each.code: each.message
    for each in (*vars(errors).values(), *vars(waits).values())
    if isinstance(each, errors.RequestError | Refusal)
}


def explain_error(code: str) -> str:
    """A sentence that explains an error code. It is empty for a code that a plugin made up."""
    if (status := code.removeprefix("backend_")).isdecimal():
        return f"The backend answered with status {status}."
    return _MESSAGES.get(code, "")


def duration(ms: float) -> str:
    if ms >= 10_000:
        return f"{ms / 1000:,.1f} s"
    return f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.1f}".removesuffix(".0") + " ms"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"
