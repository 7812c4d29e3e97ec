"""What the plugin API promises beyond a policy's one decision."""

import math
from collections import Counter
from itertools import pairwise

import pytest

from tests.support.virtual_fleet import VirtualFleet
from tokenlane import AdmissionPolicy, Classifier, Concurrency, QueuePolicy, Refusal, RequestClass
from tokenlane.testing import Harness


class Diary(AdmissionPolicy):
    def on_arrival(self, request, context):
        request.notes["calls"] = self.state[request.id] = ["arrival"]
        request.reply_headers["x-seen"] = request.id
        return Refusal("no", "No.") if request.model == "banned" else None

    def on_dispatch(self, request, backend, context):
        request.notes["calls"].append(backend.name)

    def on_finish(self, request, result, context):
        request.notes["calls"].append(result)


def test_hooks_follow_a_request_through_a_retry_to_its_result():
    proxy = Harness(diary := Diary())
    sent = proxy.send(prompt_tokens=50)
    sent.fail(503)
    proxy.advance(0.25)
    sent.first_token()
    proxy.advance(1)
    sent.finish(output_tokens=11)
    *calls, result = diary.state["0"]
    assert calls == ["arrival", "a", "b"] and sent.reply_headers == {"x-seen": "0"}
    assert (result.outcome, result.backend, result.used_tokens) == ("ok", "b", 61)
    assert (result.ttft_ms, result.tpot_ms, result.total_ms) == (250, 100, 1250)


def test_every_request_that_arrives_finishes_once():
    proxy = Harness(diary := Diary(), Concurrency(limit=1))
    _, running, waiting, _ = proxy.send(model="banned"), *(proxy.send() for _ in range(3))
    waiting.cancel()
    proxy.advance(60)
    running.cancel()
    results = [
        [each for each in calls if not isinstance(each, str)] for calls in diary.state.values()
    ]
    assert [each.error for [each] in results] == [
        "no",
        "client_left",
        "client_left",
        "queue_timeout",
    ]


class OwnState(AdmissionPolicy):
    def __post_init__(self):
        self.state = {"fresh": True}

    def admit(self, request, backends, context):
        self.state["fresh"] = False
        return backends


def test_a_plugin_that_has_its_own_state_attribute_keeps_it():
    proxy = Harness(OwnState())
    proxy.send()
    proxy.reload(new := OwnState())
    assert new.state == {"fresh": True}


class OneEach(AdmissionPolicy):
    """As a plugin written without flow keys would limit each user."""

    def __post_init__(self):
        self.num_asked = 0

    def admit(self, request, backends, context):
        self.num_asked += 1
        running = [each.headers["user"] for backend in backends for each in backend.requests]
        return [] if request.headers["user"] in running else backends


class OneEachByFlow(OneEach):
    def flow_key(self, request):
        return request.headers["user"]


@pytest.mark.parametrize("kind", [OneEach, OneEachByFlow])
def test_a_user_who_has_to_wait_blocks_nobody_else(kind):
    proxy = Harness(kind())
    flood = [proxy.send(headers={"user": "heavy"}) for _ in range(500)]
    first, second = (proxy.send(headers={"user": "light"}) for _ in range(2))
    assert first.backend and second.is_waiting
    first.finish()
    proxy.advance(0.25)
    assert second.backend
    for running, following in pairwise(flood[:6]):
        running.finish()
        assert following.backend
    assert Counter(each.is_waiting for each in flood) == {True: 494, False: 6}


@pytest.mark.parametrize("kind", [OneEach, OneEachByFlow])
def test_a_pass_asks_about_few_of_many_blocked_users(kind):
    proxy = Harness(policy := kind(), backends=["a"])
    running = [proxy.send(headers={"user": str(user)}) for user in range(300)]
    waiting = [proxy.send(headers={"user": str(user)}) for user in range(300)]
    policy.num_asked = 0
    running[-1].finish()
    assert policy.num_asked < 100
    proxy.advance(0.25)
    assert [each.is_waiting for each in waiting] == [True] * 299 + [False]


class Pinned(AdmissionPolicy):
    def admit(self, request, backends, context):
        return [backend for backend in backends if backend.name == request.headers["pin"]]


def test_a_request_that_a_plugin_keeps_to_a_full_backend_blocks_nobody_else():
    proxy = Harness(Pinned(), Concurrency(per_backend=1))
    sent = [proxy.send(headers={"pin": name}) for name in "aab"]
    assert [each.backend for each in sent] == ["a", None, "b"]


class Unranked(QueuePolicy):
    def rank(self, request):
        return (math.nan if request.model == "odd" else request.arrived_at,)


def test_a_rank_of_nan_is_an_error_and_keeps_the_order():
    limit = [{"policy": "concurrency", "limit": 1}]
    fleet = VirtualFleet(admission=limit, queue={"policy": f"{__name__}:Unranked"})
    fleet.errors, tickets = [], []
    for number in range(12):
        tickets.append(fleet.submit(model="even" if number % 3 else "odd"))
        fleet.advance(1)
    for _ in tickets:
        fleet.scheduler.close(fleet.decided[-1])
    assert fleet.decided == tickets and ["NaN" in str(each) for each in fleet.errors] == [True] * 3


class Inventive(Classifier):
    def classify(self, request, classes, backends, context):
        return RequestClass(request.model)


def test_a_classifier_cannot_invent_a_class():
    fleet = VirtualFleet(classifier={"policy": f"{__name__}:Inventive"}, classes=[{"name": "only"}])
    fleet.errors = []
    assert fleet.submit(model="new").request.request_class.name == "only" and fleet.errors
