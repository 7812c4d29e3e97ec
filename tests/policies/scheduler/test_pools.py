"""When `auto` splits a request, in simulated fleets with one prefill backend."""

from hypothesis import given
from hypothesis import strategies as st

from backends.simulated.profile import Profile
from policies.scheduler.lease import ReportedUsage, SplitLeases
from tests.support.simulations import findings_of, good_share, job, simulation
from tests.support.virtual_fleet import VirtualFleet, prompt_of
from tokenlane.lab.jobs import Job, Piece

TIGHT = [{"name": "all", "ttft_ms": 1000, "ttft_ms_per_1k_tokens": 100, "tpot_ms": 9}]


def chats_and_documents():
    chats = [job(n / 6, 100, 60) for n in range(180)]
    return chats + [job(4 + n * 1.3, 16_000, 30) for n in range(20)]


def run(jobs, mode="auto", profile=Profile()):  # noqa: B008
    sections = {"classes": TIGHT, "disaggregation": {"mode": mode}}
    return simulation(2, [profile], num_prefill=1, **sections).run(jobs)


def legs_of(record):
    return [leg.backend for leg in record.attempts[0].legs]


def test_long_prompts_are_split_and_short_ones_go_straight_to_the_decoder(tmp_path):
    records = run(chats_and_documents())
    assert all(legs_of(record) == ["backend-1"] for record in records[:180])
    assert all(legs_of(record) == ["backend-0", "backend-1"] for record in records[180:])
    assert good_share(records) == 1

    pools = findings_of(tmp_path, records)["pools"]
    assert 8 < pools["split_pct"] < 12 and pools["short_pool"] is None
    assert pools["stall_avoided_ms"] > 5 * pools["handover_ms"] > 0


def test_a_prompt_that_the_decoder_mostly_has_is_not_split_again():
    document = Piece(1, 16_000)
    turns = [Job(5 + 3 * n, (document, Piece(2 + n, 50)), 30) for n in range(3)]
    records = run(chats_and_documents()[:90] + turns)[90:]
    assert [len(legs_of(record)) for record in records] == [2, 1, 1]
    assert records[1].cached_tokens > 15_000


def test_one_transfer_shows_that_a_link_is_too_slow():
    slow = Profile(link_gb_per_s=0.3)
    records = run(chats_and_documents(), profile=slow)
    assert sum(len(legs_of(record)) == 2 for record in records) == 1
    assert good_share(records) > 0.9 > 0.5 > good_share(run(chats_and_documents(), "always", slow))


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from(range(7))), max_size=40))
def test_every_counter_comes_back_however_split_requests_end(steps):
    fleet = VirtualFleet(3, disaggregation={"mode": "always"})
    fleet.backends[0].role = "prefill"
    fleet.configure(disaggregation={"mode": "always"})
    tickets = [fleet.submit(prompt_of(900, n), may_split=True, streamed=n < 4) for n in range(6)]
    assert all(isinstance(ticket.decision, SplitLeases) for ticket in tickets)
    assert fleet.scheduler.in_flight.total == 6
    for number, action in steps:
        prefill, decode = tickets[number].decision
        fleet.advance(0.01)
        [
            lambda lease=prefill: lease.mark_first_token({}),
            lambda lease=prefill: lease.finish(ReportedUsage(None, None)),
            prefill.fail,
            decode.hand_over,
            lambda lease=decode: lease.mark_first_token({}),
            lambda lease=decode: lease.finish(ReportedUsage(900, 10)),
            decode.fail,
        ][action]()
    for ticket in tickets:
        fleet.scheduler.close(ticket)

    assert fleet.scheduler.in_flight.total == 0
    for backend in fleet.backends:
        assert not (backend.num_in_flight or backend.pending_prefill_tokens)
        assert not (backend.unreported_tokens or backend.inbound.tokens)
        assert not any(backend.requests)
