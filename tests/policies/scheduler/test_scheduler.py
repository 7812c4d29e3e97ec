from collections import Counter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from policies.api import Choice, EngineReport, Hold, QueuePolicy, RoutingPolicy, Tenant
from policies.builtin import BUILT_IN, Concurrency
from policies.scheduler.lease import Lease, ReportedUsage
from policies.scheduler.queue import Queue
from tests.support.virtual_fleet import VirtualFleet, prompt_of, verdict

CLASSES = [
    {"name": "vip", "models": ["vip"], "priority": 1, "ttft_ms": 9000},
    {"name": "quick", "models": ["quick"], "ttft_ms": 100},
    {"name": "batch", "ttft_ms": 5000},
]


def limited(**options):
    return [{"policy": "concurrency", **options}]


@pytest.mark.parametrize(
    ("policy", "order"),
    [
        ("fifo", ["batch", "quick", "vip"]),
        ("priority", ["vip", "batch", "quick"]),
        ("deadline", ["vip", "quick", "batch"]),
    ],
)
def test_the_queue_policy_sets_the_order(policy, order):
    fleet = VirtualFleet(classes=CLASSES, admission=limited(limit=1), queue={"policy": policy})
    for model in ("first", "batch", "quick", "vip"):
        fleet.submit(model=model)
        fleet.advance(1)
    for _ in range(3):
        fleet.scheduler.close(fleet.decided[-1])
    assert [ticket.request.model for ticket in fleet.decided[1:]] == order


def test_a_limit_per_backend_fills_them_all_before_anything_waits():
    fleet = VirtualFleet(admission=limited(per_backend=2), routing={"policy": "cache_aware"})
    tickets = [fleet.submit(prompt_of(900, "same")) for _ in range(7)]
    assert [backend.num_in_flight for backend in fleet.backends] == [2, 2, 2]
    assert (verdict(tickets[-1]), tickets[-1].wait.held_by) == ("waiting", "concurrency")


def test_a_class_at_its_limit_holds_up_no_other():
    fleet = VirtualFleet(classes=CLASSES, admission=limited(per_class={"vip": 1}))
    tickets = [fleet.submit(model=model) for model in ("vip", "vip", "batch")]
    assert list(map(verdict, tickets)) == ["running", "waiting", "running"]


def test_a_full_queue_sheds_the_lowest_priority_first():
    fleet = VirtualFleet(classes=CLASSES, admission=limited(limit=1), queue={"max_waiting": 2})
    tickets = [fleet.submit(model=model) for model in ("batch",) * 4 + ("vip",)]
    assert list(map(verdict, tickets)) == [
        "running",
        "waiting",
        "queue_full",
        "queue_full",
        "waiting",
    ]


def test_each_request_waits_for_max_wait_and_no_longer():
    fleet = VirtualFleet(admission=limited(limit=1), queue={"max_wait_s": 10})
    _, first = fleet.submit(), fleet.submit()
    fleet.advance(4)
    second = fleet.submit()
    fleet.advance(6)
    assert (verdict(first), verdict(second)) == ("queue_timeout", "waiting")
    fleet.advance(4)
    assert verdict(second) == "queue_timeout"


def test_those_waiting_are_told_when_their_last_backend_goes():
    fleet = VirtualFleet(1, admission=limited(limit=1))
    _, waiting = fleet.submit(), fleet.submit()
    fleet.backends[0].is_up = False
    fleet.scheduler.run_pass()
    fleet.advance(fleet.scheduler.rules.limits.no_backend_wait_s)
    assert verdict(waiting) == "no_backend"


def test_a_pass_looks_at_the_head_of_the_queue_only(monkeypatch):
    fleet = VirtualFleet(admission=limited(limit=1))
    running, *_ = [fleet.submit() for _ in range(2000)]
    asked, admit = [], Concurrency.admit
    monkeypatch.setattr(Concurrency, "admit", lambda *a: asked.append(a) or admit(*a))
    fleet.scheduler.close(running)
    assert len(asked) == 2


def test_kv_pressure_counts_what_was_sent_since_the_report():
    fleet = VirtualFleet(1, admission=[{"policy": "kv_pressure", "max_usage": 0.9}])
    fleet.backends[0].take_report(
        EngineReport(1, 0, kv_usage=0.5, kv_capacity_tokens=10_000), now=0.0
    )
    tickets = [fleet.submit(prompt_of(1500, seed)) for seed in range(3)]
    assert list(map(verdict, tickets)) == ["running", "running", "waiting"]


def test_kv_pressure_lets_an_idle_backend_take_anything():
    fleet = VirtualFleet(1, admission=[{"policy": "kv_pressure"}])
    fleet.backends[0].take_report(
        EngineReport(0, 0, kv_usage=0.0, kv_capacity_tokens=1000), now=0.0
    )
    assert verdict(fleet.submit(prompt_of(990, 0))) == "running"


class Hesitant(RoutingPolicy):
    def choose(self, request, backends, context):
        return Hold(0.4, "unsure", Choice(backends[0]))


def test_a_policy_that_always_holds_cannot_make_the_queue_refuse():
    fleet = VirtualFleet(routing={"policy": f"{__name__}:Hesitant"}, queue={"max_wait_s": 1})
    tickets = [fleet.submit() for _ in range(100)]
    assert Counter(map(verdict, tickets)) == {"waiting": 64, "running": 36}
    fleet.advance(1)
    assert set(map(verdict, tickets)) == {"running"} and "unsure" in tickets[0].wait.detail


class AnyHistory(RuleBasedStateMachine):
    """Arrivals, first tokens, finishes, failures, hang-ups, reports and reloads, in any order."""

    def __init__(self):
        super().__init__()
        self.fleet, self.open = VirtualFleet(admission=limited(limit=2)), []

    def leases(self):
        return [ticket.decision for ticket in self.open if isinstance(ticket.decision, Lease)]

    @rule(model=st.sampled_from(["vip", "quick", "batch"]), size=st.integers(1, 900))
    def arrive(self, model, size):
        prompt, streamed = prompt_of(size, size % 3), size % 2 == 0
        self.open.append(self.fleet.submit(prompt, model=model, streamed=streamed))

    @precondition(lambda self: self.leases())
    @rule(data=st.data())
    def first_token(self, data):
        data.draw(st.sampled_from(self.leases())).mark_first_token({})

    @precondition(lambda self: self.open)
    @rule(data=st.data(), how=st.sampled_from(["finish", "fail", "hang up"]))
    def end(self, data, how):
        ticket = self.open.pop(data.draw(st.integers(0, len(self.open) - 1)))
        if isinstance(lease := ticket.decision, Lease) and how != "hang up":
            lease.finish(ReportedUsage(50, 70)) if how == "finish" else lease.fail()
        self.fleet.scheduler.close(ticket)
        if isinstance(lease, Lease):
            lease.mark_first_token({})  # late news must change nothing

    @rule(seconds=st.sampled_from([1, 100]), index=st.integers(0, 2), is_up=st.booleans())
    def time_passes(self, seconds, index, is_up):
        self.fleet.backends[index].is_up = is_up
        self.fleet.backends[index].take_report(EngineReport(1, 0, 0.5, 1000), self.fleet.now)
        self.fleet.advance(seconds)

    @rule(
        routing=st.sampled_from([*BUILT_IN[RoutingPolicy], f"{__name__}:Hesitant"]),
        queue=st.sampled_from(list(BUILT_IN[QueuePolicy])),
        limit=st.integers(1, 3),
        first=st.integers(0, 2),
    )
    def reload(self, routing, queue, limit, first):
        self.fleet.configure(
            self.fleet.backends[first:],
            classes=CLASSES[first:],
            routing={"policy": routing},
            queue={"policy": queue, "max_waiting": limit},
            admission=[*limited(per_backend=limit), {"policy": "kv_pressure"}],
        )

    @invariant()
    def counters_match_what_is_open(self):
        scheduler, by_backend = self.fleet.scheduler, Counter(x.backend for x in self.leases())
        assert scheduler.in_flight.total == len(self.leases())
        assert set(scheduler.waiting) == {ticket for ticket in self.open if ticket.decision is None}
        assert len(set(self.fleet.decided)) == len(self.fleet.decided)
        caches = [backend.approximate for backend in self.fleet.backends]
        assert scheduler.estimates.prefix_index.num_blocks == sum(
            each.num_blocks for each in caches
        )
        for backend in self.fleet.backends:
            assert backend.num_in_flight == by_backend[backend] == len([*backend.requests])
            assert backend.approximate.num_tokens == sum(
                run.tokens for run in backend.approximate.runs
            )

    def teardown(self):
        for ticket in self.open:
            self.fleet.scheduler.close(ticket)
        in_flight = self.fleet.scheduler.in_flight
        assert not self.fleet.scheduler.waiting
        assert in_flight.total == 0 and not any(in_flight.by_class.values())
        for backend in self.fleet.backends:
            assert backend.num_in_flight == 0
            assert not any(run.pinned_for for run in backend.approximate.runs)
            assert (backend.pending_prefill_tokens, backend.unreported_tokens) == (0, 0)


TestEveryCounterReturnsToZero = AnyHistory.TestCase


@pytest.mark.parametrize("policy", ["deadline", "fair"])
def test_a_pass_does_no_more_for_many_tenants_than_for_a_few(monkeypatch, policy):
    fleet = VirtualFleet(admission=limited(limit=1), queue={"policy": policy})
    running, *_ = [fleet.submit(tenant=Tenant(str(number))) for number in range(2000)]
    filed, file = [], Queue._file
    monkeypatch.setattr(Queue, "_file", lambda *a: filed.append(a) or file(*a))
    fleet.scheduler.close(running)
    assert len(filed) < 25 and fleet.decided[-1].request.tenant.name == "1"
