import pytest

from policies.api import AdmissionPolicy, Pending
from policies.scheduler.scheduler import Scheduler
from tests.support.virtual_fleet import VirtualFleet, verdict

ONE_AT_A_TIME = [{"policy": "concurrency", "limit": 1}]


class AsksOutside(AdmissionPolicy):
    """Returns the `Pending` in a request's notes, once."""

    def on_arrival(self, request, context):
        return request.notes.pop("pending", None)


def asking_fleet(**queue):
    return VirtualFleet(admission=[{"policy": f"{__name__}:AsksOutside"}], queue=queue)


def test_a_pending_answer_that_never_comes_ends_at_the_queues_limit():
    fleet = asking_fleet(max_wait_s=10)
    stuck, other = fleet.submit(notes={"pending": Pending()}), fleet.submit()
    fleet.advance(9.9)
    assert (verdict(stuck), verdict(other)) == ("waiting", "running")
    fleet.advance(0.2)
    assert verdict(stuck) == "queue_timeout"


def test_a_pending_answer_that_came_before_it_was_returned_is_not_missed():
    fleet, pending = asking_fleet(), Pending()
    pending.resolve()
    ticket = fleet.submit(notes={"pending": pending})
    fleet.advance(0.01)
    assert verdict(ticket) == "running"


def test_one_pending_answer_wakes_all_who_still_wait_for_it():
    fleet, pending = asking_fleet(), Pending()
    gone, *others = [fleet.submit(notes={"pending": pending}) for _ in range(3)]
    fleet.scheduler.close(gone)
    pending.resolve()
    assert fleet.decided == others and not fleet.scheduler.waiting


@pytest.mark.parametrize("queue", [{}, {"max_wait_s": 45}, {"max_wait_s": 60}])
def test_writing_the_usual_limit_does_not_shorten_a_wait_for_a_slot(queue):
    classes = [{"name": "vip", "models": ["vip"], "priority": 1}, {"name": "batch"}]
    fleet = VirtualFleet(1, classes=classes, queue=queue)
    fleet.backends[0].slots.limit = fleet.backends[0].slots.window = 2
    fleet.submit(model="vip")
    *_, last = [fleet.submit(streamed=True) for _ in range(4)]
    fleet.advance(1799)
    assert (verdict(last), last.wait.held_by) == ("waiting", "slots")
    fleet.advance(2)
    assert verdict(last) == "queue_timeout"


def test_a_long_queue_is_classified_again_a_part_at_a_time_and_keeps_its_order(monkeypatch):
    fleet, classified = VirtualFleet(admission=ONE_AT_A_TIME), []
    running, first, *_ = [fleet.submit() for _ in range(3001)]
    classify = Scheduler.classify
    monkeypatch.setattr(Scheduler, "classify", lambda s, r: classified.append(r) or classify(s, r))

    fleet.scheduler.configure(fleet.scheduler.rules, fleet.backends[:2])
    assert not classified  # a change of fleet alone changes no class
    fleet.configure(admission=ONE_AT_A_TIME, classes=[{"name": "new"}])
    assert 0 < len(classified) <= 256
    fleet.advance(0)
    assert {ticket.request.request_class.name for ticket in fleet.scheduler.waiting} == {"new"}
    fleet.scheduler.close(running)
    assert fleet.decided == [running, first]


def test_a_resumption_stays_first_through_a_reload():
    fleet = VirtualFleet(admission=ONE_AT_A_TIME)
    running, _, resumption = fleet.submit(), fleet.submit(), fleet.submit(is_resumption=True)
    fleet.configure(admission=ONE_AT_A_TIME, classes=[{"name": "new"}])
    fleet.advance(1)
    fleet.scheduler.close(running)
    assert fleet.decided == [running, resumption] and resumption.request.is_resumption
