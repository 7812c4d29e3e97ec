from tests.support.scripted_server import status
from tests.support.wire import ROLE, STOP, WORD, chat, sse
from tracing.usage import MAX_UNKNOWN_NAMES

LAX = [{"name": "chat", "ttft_ms": 60_000, "tpot_ms": 60_000}]


async def with_usage(call):
    cached = {"prompt_tokens_details": {"cached_tokens": 16}}
    usage = {"prompt_tokens": 40, "completion_tokens": 7} | cached
    await call.send(ROLE, WORD, sse({"choices": [], "usage": usage}), STOP)


async def test_requests_and_tokens_are_counted_by_tenant_and_model(lab):
    server = await lab.server(models=["tiny", "other"])
    tenants = [{"name": name, "keys": [name]} for name in ("one", "two")]
    proxy = await lab.proxy([server], tenants=tenants, classes=LAX)
    await proxy.ask(chat("word " * 80), headers={"x-api-key": "one"})
    for server.script in (with_usage, status(429), status(504), status(400)):
        await proxy.ask(chat(model="other"), headers={"x-api-key": "two"})

    async def tokens(tenant, source):
        labels = {"tenant": tenant, "source": source}
        kinds = "prompt", "cached", "output"
        return [await proxy.metric("usage_tokens_total", kind=kind, **labels) for kind in kinds]

    assert await tokens("two", "usage") == [40, 16, 7]
    assert await tokens("two", "estimate") == await tokens("one", "usage") == [0, 0, 0]
    prompt, cached, output = await tokens("one", "estimate")
    assert 50 < prompt < 200 and (cached, output) == (0, 3)
    for result, count in {"good": 1, "refused": 0, "failed": 2, "client": 1}.items():
        labels = {"tenant": "two", "model": "other", "result": result}
        assert await proxy.metric("usage_requests_total", **labels) == count


async def test_clients_cannot_add_series_without_end_or_crowd_out_known_names(lab):
    anything, listed = await lab.server(), await lab.server(models=["listed"])
    sections = {"tenants": [{"name": "known", "keys": ["k"]}], "auth": {"trust_gateway": True}}
    proxy = await lab.proxy([listed], **sections)
    await proxy.ask(chat(model="typo"), headers={"x-api-key": "k", "x-tokenlane-tenant": "t"})
    proxy.apply([listed, (anything, {"models": ["*"]})], **sections)
    await proxy.all_up()
    for number in range(MAX_UNKNOWN_NAMES + 10):
        headers = {"x-api-key": "k", "x-tokenlane-tenant": f"t{number}"}
        assert (await proxy.ask(chat(model=f"m{number}"), headers=headers)).is_ok
    await proxy.ask(chat(model="listed"), headers={"x-api-key": "k"})

    samples = [s for s in await proxy.samples() if s.name == "tokenlane_usage_requests_total"]
    for label, known in ("tenant", "known"), ("model", "listed"):
        names = {sample.labels[label] for sample in samples}
        assert len(names) == MAX_UNKNOWN_NAMES + 2 and {known, "(other)"} <= names
        assert await proxy.metric("usage_requests_total", **{label: "(other)"}) == 11
