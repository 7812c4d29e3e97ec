"""A lease gives its counters back, and tells the truth about its prompt, however it ends."""

import pytest

from policies.predict.batch_state import BatchState
from policies.predict.fit import Fit
from policies.scheduler.lease import ReportedUsage
from tests.support.virtual_fleet import VirtualFleet, prompt_of, request


def broken(*arguments):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Fit, "learn"), *((BatchState, name) for name in ("forecast", "start", "first_token", "end"))],
)
def test_a_fault_in_learning_costs_no_request_and_no_counter(monkeypatch, owner, method):
    monkeypatch.setattr(owner, method, broken)
    fleet = VirtualFleet(1, admission=[{"policy": "concurrency", "limit": 1}])
    fleet.errors = []
    for ticket in [fleet.submit(prompt_of(900, seed), streamed=True) for seed in range(3)]:
        fleet.advance(0.1)
        ticket.decision.mark_first_token({0: [fleet.now]})
        ticket.decision.finish(ReportedUsage(900, 5))
    [backend] = fleet.backends
    assert fleet.errors and fleet.scheduler.in_flight.total == 0
    assert (backend.num_in_flight, backend.unreported_tokens) == (0, 0)
    assert owner is BatchState or not list(backend.requests)


def cached_tokens(fleet, key):
    return fleet.backends[0].cached_tokens(fleet.scheduler.classify(request(key)))


@pytest.mark.parametrize(
    ("streamed", "after_s", "has_token", "is_cached"),
    [
        (True, 9, False, False),
        (True, 0, True, True),
        (False, 0, False, False),
        (False, 9, False, True),
    ],
)
def test_a_prompt_whose_client_left_is_cached_only_if_it_was_computed(
    streamed, after_s, has_token, is_cached
):
    fleet, start = VirtualFleet(1), prompt_of(1000, "start")
    fleet.serve(start)
    ticket = fleet.submit(key := start + prompt_of(9000, "rest"), streamed=streamed)
    fleet.advance(after_s)
    if has_token:
        ticket.decision.mark_first_token({})
    fleet.scheduler.close(ticket)
    assert cached_tokens(fleet, key) == pytest.approx(10_000 if is_cached else 1000, rel=0.1)


def test_an_unstreamed_request_is_pending_only_for_as_long_as_its_prefill_takes():
    fleet = VirtualFleet(1)
    view = fleet.submit(prompt_of(10_000, 0), streamed=False).decision.backend
    assert view.pending_prefill_tokens == 10_000
    fleet.advance(5)
    assert (view.pending_prefill_tokens, view.num_in_flight) == (0, 1)
