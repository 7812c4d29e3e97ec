"""The real proxy, the simulator and /admin/explain drive one lifecycle, so they decide alike."""

import json

from proxy.config.setup import Source
from tests.support.lab import config_text
from tests.support.scripted_server import status, words
from tokenlane.lab.jobs import Job, Piece
from tokenlane.lab.simulation import SimulatedFleet, Simulation
from tracing.figures import record_of

PLUGIN = """
from tokenlane import AdmissionPolicy, FirstMatch, Refusal

class ByTier(FirstMatch):
    body_fields = ("tier",)

    def classify(self, request, classes, backends, context):
        return classes.get(request.fields.get("tier")) or classes["rest"]

class ByHeader(AdmissionPolicy):
    def admit(self, request, backends, context):
        if request.headers.get("X-Want") == "nothing":
            return Refusal("unwanted", "No.")
        wanted = [each for each in backends if each.labels["id"] == request.headers.get("X-Want")]
        return wanted or backends
"""
SECTIONS = {
    "tenants": [{"name": name, "keys": [name]} for name in ("one", "two")],
    "auth": {"cache_salt_per_tenant": True},
    "classifier": {"policy": "./p.py:ByTier"},
    "classes": [{"name": "gold"}, {"name": "rest"}],
    "admission": [{"policy": "./p.py:ByHeader"}],
    "routing": {"policy": "prefix_load"},
}
MODELS = ["big", "big", "big", "small", "small"]
SIMULATED_NAMES = {f"backend-{number}": name for number, name in enumerate("abcde")}


def script():
    def job(tenant, model, *pieces, want=None, **fields):
        headers = (("x-want", want),) if want else ()
        pieces = tuple(Piece(piece, 500) for piece in pieces)
        more = {"model": model, "headers": headers, "fields": tuple(fields.items())}
        return Job(0, pieces, 3, tenant=tenant, **more)

    jobs = [
        job("one", "big", 1),
        job("two", "big", 1),  # the same text under another salt is cached nowhere
        job("two", "big", 1, 2, tier="gold"),
        job("one", "big", 1, 3),
        job("one", "small", 1),
        job("one", "small", 4, want="nothing"),
        job("two", "big", 5, want="c"),  # which refuses it
        job("two", "big", 5, 6, want="b"),
        job("one", "small", 1, 7),
        job("two", "small", 8, want="e", tier="gold"),
    ]
    return [each._replace(at_s=5.0 * number) for number, each in enumerate(jobs)]


def decisions(record, names=None):
    calls = [call for attempt in record.attempts for call in attempt.legs]
    tries = [((names or {}).get(c.backend, c.backend), c.error) for c in calls]
    was_cached = [call.predicted_cached_tokens > 0 for call in calls]
    return record.tenant, record.model, record.class_name, record.error, tries, was_cached


async def test_the_proxy_the_simulator_and_explain_decide_alike(lab):
    (lab.folder / "p.py").write_text(PLUGIN)
    servers = [
        (
            await lab.server(status(503) if name == "c" else words(), models=[model]),
            {"models": [model], "labels": {"id": name}},
        )
        for name, model in zip("abcde", MODELS, strict=True)
    ]
    proxy, explained = await lab.proxy(servers, health={"ramp_s": 0}, **SECTIONS), []
    timelines, end = [], proxy.service.recorder.end
    proxy.service.recorder.end = lambda trace, each: (timelines.append(each), end(trace, each))
    for job in (jobs := script()):
        body = {"model": job.model, "messages": job.messages(), "stream": True, **dict(job.fields)}
        headers = {"authorization": f"Bearer {job.tenant}", **dict(job.headers)}
        explained.append((await proxy.ask(body, "/admin/explain", headers=headers)).json)
        await proxy.ask(body, headers=headers)
        await proxy.settled()
    real = [decisions(record_of(timeline, 0)) for timeline in timelines]

    setup = Source(lab.folder / "c.yaml").load(config_text(servers, **SECTIONS).encode())
    records = Simulation(setup, SimulatedFleet(5, error_shares=(0, 0, 1, 0, 0))).run(jobs)
    assert real == [decisions(record, SIMULATED_NAMES) for record in records]
    assert [tries for *_, tries, _ in real[:4]] == [[(name, None)] for name in "abba"]
    assert real[6][4][0] == ("c", "backend_503") and real[6][3] is None

    for said, (tenant, _, class_name, error, tries, _) in zip(explained, real, strict=True):
        assert (said["tenant"], said["class"]) == (tenant, class_name), json.dumps(said)
        decision = said["decision"]
        assert decision.get("backend", decision.get("code")) == (tries[0][0] if tries else error)


async def test_explain_takes_a_tenant_by_name_and_leaves_a_random_draw_to_the_request(lab):
    sections = {"tenants": SECTIONS["tenants"], "routing": {"policy": "power_of_two"}}
    proxy = await lab.proxy(await lab.servers(*[None] * 5), **sections)
    for _ in range(10):
        said = (await proxy.ask(path="/admin/explain?tenant=two")).json
        reply = await proxy.ask(headers={"x-api-key": "two"})
        assert (said["tenant"], said["decision"]["backend"]) == ("two", reply.backend)
        await proxy.settled()
    assert (await proxy.ask(path="/admin/explain?tenant=three")).code == "unknown_tenant"
