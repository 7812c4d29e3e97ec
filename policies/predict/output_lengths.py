"""Expects an answer to be as long as the recent answers to similar requests."""

from collections import OrderedDict
from collections.abc import Hashable
from statistics import median_high

from policies.api.request import Request

_DEFAULT_TOKENS = 256
_MIN_SAMPLES = 3
_MAX_SAMPLES = 31


class OutputLengths:
    def __init__(self, max_groups: int = 20_000) -> None:
        self._max_groups = max_groups
        self._recent: OrderedDict[Hashable, list[int]] = OrderedDict()
        """The last lengths of each group. The group that has learnt least recently is first."""

    def expect(self, request: Request) -> int:
        """The number of tokens expected in each choice."""
        typical = self._typical(request)
        return typical if request.max_tokens is None else min(typical, request.max_tokens)

    def learn(self, request: Request, output_tokens: int) -> None:
        # An answer that max_tokens cut short tells only that it would have been longer.
        was_cut = request.max_tokens is not None and output_tokens >= request.max_tokens
        if was_cut and output_tokens < self._typical(request):
            return
        for group in _groups(request):
            lengths = self._recent.setdefault(group, [])
            lengths.append(output_tokens)
            del lengths[:-_MAX_SAMPLES]
            self._recent.move_to_end(group)
        while len(self._recent) > self._max_groups:
            self._recent.popitem(last=False)

    def _typical(self, request: Request) -> int:
        groups = _groups(request, size_offsets=(0, -1, 1))
        for lengths in filter(None, map(self._recent.get, groups)):
            if len(lengths) >= _MIN_SAMPLES:
                return median_high(lengths)
        return _DEFAULT_TOKENS


def _groups(request: Request, size_offsets: tuple[int, ...] = (0,)) -> list[Hashable]:
    """The groups of similar requests, narrowest first. Size tells tasks of one prompt apart."""
    model, route, prompt = request.model, request.route, request.prompt
    size = (prompt.text_bytes // 4 + prompt.other_tokens).bit_length() // 2  # steps of 4 times
    return [
        *[(model, route, prompt.system_hash, size + offset) for offset in size_offsets],
        (model, route, prompt.system_hash),
        *[(model, route, None, size + offset) for offset in size_offsets],
        (model, route),
        (model,),
    ]
