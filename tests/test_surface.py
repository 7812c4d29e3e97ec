"""Pins the names that the docs show. A line may go once the changelog gives its upgrade step."""

import asyncio
import inspect
import json
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import msgspec
import typer
from aiohttp import web

import tokenlane
from backends.simulated.profile import Profile
from policies.api import Refusal
from policies.builtin import BUILT_IN
from policies.scheduler.rules import QueueLimits
from proxy.admin.gauges import StateCollector
from proxy.config.reload import Reload
from proxy.config.schema import Config
from proxy.protocol import errors
from tests.support.collector import attributes_of
from tests.support.commands import run
from tests.support.lab import config_text
from tests.support.redis_server import RedisServer
from tests.support.scripted_server import gated, status
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD, chat, fixture, sse
from tokenlane import testing
from tokenlane.cli import app
from tokenlane.lab.record_files import RecordReader
from tokenlane.report.findings import Findings
from tracing.attributes import request_attributes
from tracing.records import Header, Record
from tracing.timeline import Outcome, Timeline

PINNED = Path(__file__).parent / "fixtures" / "surface.txt"
ROOT = Path(__file__).parents[1]
MANUAL = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
SHOWN_WORDS = set(
    re.findall(r"[\w-]+", " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.DOTALL)))
)


def is_shown(line):
    """The docs cover most kinds of name whole. Of JSON, they show only some keys."""
    kind, *words = re.findall(r"[\w-]+", line)
    return kind not in ("explain", "log", "report", "status") or SHOWN_WORDS.issuperset(words)


def assert_pinned(kinds, found):
    pinned = {line for line in PINNED.read_text().splitlines() if line.split()[0] in kinds}
    gone, new = sorted(pinned - set(found)), sorted(filter(is_shown, set(found) - pinned))
    assert not gone, f"keep these working, or give their upgrade step in CHANGELOG.md: {gone}"
    assert not new, f"the docs show these, so add them to {PINNED.name}:\n" + "\n".join(new)


def paths_in(kind, path):
    """Of every field, however deep."""
    if isinstance(kind, type):
        kind = msgspec.inspect.type_info(kind)
    for field in getattr(kind, "fields", ()):
        yield f"{path}{field.encode_name}"
        yield from paths_in(field.type, f"{path}{field.encode_name}.")
    inner = [getattr(kind, name, None) for name in ("item_type", "value_type", "type")]
    for each in filter(None, [*inner, *getattr(kind, "types", ())]):
        yield from paths_in(each, path)


def test_commands_and_flags():
    commands = typer.main.get_command(app).commands
    found = [
        f"command {name} {spelling}".rstrip()
        for name, command in commands.items()
        for spelling in ["", *(s for p in command.params for s in p.opts + p.secondary_opts)]
    ]
    assert_pinned(["command"], found)


def test_config_keys_and_policies():
    found = [*paths_in(Config, "key "), *paths_in(QueueLimits, "key queue.")]
    found += paths_in(Profile, "profile ")
    for kind, policies in BUILT_IN.items():
        for name, policy in policies.items():
            line = f"policy {kind.__name__} {name}"
            found += [line, *paths_in(policy, f"{line} ")]
    assert_pinned(["key", "profile", "policy"], found)


def test_the_plugin_api():
    """Members are promised one by one, so a new one need not be pinned."""
    found = [f"export {name}" for name in tokenlane.__all__]
    for line in PINNED.read_text().splitlines():
        if promised := re.fullmatch(r"export (\w+)\.(\w+)(\(.*\))?", line):
            kind, name, call = promised.groups()
            member = getattr(getattr(tokenlane, kind), name)
            arguments = list(inspect.signature(member).parameters)[1:] if call else None
            assert not call or f"({', '.join(arguments)})" == call
            assert re.search(rf"\b{name}\b", MANUAL), line
            found.append(line)
    assert_pinned(["export"], found + [f"export testing {name}" for name in testing.__all__])


def test_the_record_format():
    found = [*paths_in(Header, "record header."), *paths_in(Record, "record ")]
    assert_pinned(["record", "outcome"], [*found, *(f"outcome {each}" for each in Outcome)])


def test_error_codes_and_their_statuses():
    """Every error is a constant of some module, so none can be missed here."""
    modules = [
        import_module(each.name)
        for name in ("policies", "proxy")
        for each in pkgutil.walk_packages(import_module(name).__path__, f"{name}.")
    ]
    values = [value for module in modules for value in vars(module).values()]
    values += map(errors.from_backend_status, (400, 404, 429, 500, 503, 504))
    found = [value for value in values if isinstance(value, errors.RequestError | Refusal)]
    assert_pinned(["error"], [f"error {each.code} {each.status}" for each in found])


def keys_in(value, path, named_by_users=()):
    """Of decoded JSON, however deep. The keys under `named_by_users` are data, not names."""
    for item in value if isinstance(value, list) else ():
        yield from keys_in(item, path, named_by_users)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{path}{key}"
        if key not in named_by_users:
            yield from keys_in(item, f"{path}{key}.", named_by_users)


def test_the_json_of_report():
    assert_pinned(["report"], list(paths_in(Findings, "report ")))


async def test_the_json_of_explain(lab):
    (lab.folder / "p.py").write_text(
        "from tokenlane import *\nclass P(RoutingPolicy):\n"
        "    def choose(self, request, backends, context):\n"
        "        return Hold(1, 'why', Choice(backends[0]))"
    )
    first, second = await lab.servers(gated(gate := asyncio.Event()), None)
    pools = [(first, {"role": "prefill"}), (second, {"role": "decode"})]
    proxy, replies = await lab.proxy(pools, disaggregation={"mode": "always"}), []

    async def explain(body=None):
        replies.append((await proxy.ask(body, "/admin/explain")).json)

    await explain()
    await explain(chat(model="absent"))
    proxy.apply([first], routing={"policy": "./p.py:P"})
    await explain()
    proxy.apply([first], admission=[{"policy": "concurrency", "limit": 1}])
    await explain()
    running = proxy.start()
    await eventually(lambda: first.calls)
    await explain()
    gate.set()
    await running
    actions = [f"explain action {reply['decision']['action']}" for reply in replies]
    assert_pinned(["explain"], [*keys_in(replies, "explain "), *actions])


async def test_the_json_of_logs(lab):
    (lab.folder / "p.py").write_text(
        "import tokenlane\nclass P(tokenlane.RoutingPolicy):\n    def choose(*_): 1 / 0"
    )
    (config := lab.folder / "c.yaml").write_text(
        config_text(
            [await lab.server()],
            tenants=[{"name": "t", "keys": ["k"]}],
            routing={"policy": "./p.py:P"},
            log={"format": "json", "requests": "all"},
            redis={"url": (await lab.start(RedisServer(lab.folder))).url},
        )
    )
    proxy = await lab.command("--config", str(config), "--workers", "2")
    await proxy.ask(headers={"x-api-key": "k"})
    await proxy.ask()
    await eventually(lambda: "invalid_api_key" in proxy.log.read_text())
    lines = [json.loads(line) for line in proxy.log.read_text().splitlines()]
    assert_pinned(["log"], list(keys_in(lines, "log ")))


async def prefills(call):
    if call.json.get("user") == "fails":
        return await status(500)(call)
    return web.json_response({"kv_transfer_params": {}, "metrics": {"queue_time_ms": 1}})


async def decodes(call):
    if not call.json["stream"]:
        return web.json_response({"usage": {"completion_tokens": 1}})
    for pause_s in 0, 0, 0, 0, 0.5:
        await asyncio.sleep(pause_s)
        await call.send(ROLE, WORD)
    times = ["kv_transfer_time_ms", "time_to_first_token_ms", "generation_time_ms"]
    await call.send(sse({"choices": [], "usage": {}, "metrics": dict.fromkeys(times, 0.1)}), STOP)
    return call.stream


async def test_routes_headers_metrics_and_spans(lab):
    """Of a proxy with every feature on, after a split, a retry and a reply that is not streamed."""
    prefiller, decoder = await lab.servers(prefills, decodes)
    decoder.pages["/metrics"] = status(200, fixture("vllm_metrics.txt"), "text/plain")
    decoder.pages["/kv_event_sources"] = status(404)
    proxy, collector = await lab.traced_proxy(
        [(prefiller, {"role": "prefill"}), (decoder, {"kv_events": True})],
        disaggregation={"mode": "always"},
        redis={"url": (await lab.start(RedisServer(lab.folder))).url},
        discovery={"dns": [{"url": decoder.url}]},
        admission=[
            {"policy": "rate_limit", "requests_per_minute": 99, "tokens_per_minute": 9999},
            {"policy": "concurrency", "limit": 1},
        ],
        health={"metrics_interval_s": 0.01},
    )
    await proxy.metric_reaches("backend_reporting", 1)
    replies = await asyncio.gather(
        *map(proxy.ask, [chat(), chat(user="fails"), chat(stream=False)])
    )
    await eventually(lambda: len(collector.traces) == 3)
    proxy.service.state.policy_errors["any"] += 1

    headers = {name.lower() for reply in replies for name in reply.headers}
    found = {f"header {name}" for name in headers if name.startswith("x-")}
    found |= {f"route {method} {path}" for method, path in proxy.service.setup.routes}
    for route in proxy.app.router.routes():
        if route.method not in ("HEAD", "*") and not route.resource.canonical.startswith("/ui/"):
            found.add(f"route {route.method} {route.resource.canonical}")
    for family in StateCollector(proxy.service.state).collect():
        labels = {label for sample in family.samples for label in sample.labels} - {"le"}
        found.add(f"metric {family.name} {family.type}")
        if family.name != "tokenlane_ttft_error_seconds":  # empty until there is a cost model
            found |= {f"metric {family.name} by {label}" for label in labels}
    for trace in collector.traces.values():
        found |= {f"span {name}" for name in trace.child_names}
        found |= {f"attribute {name}" for span in trace.spans for name in attributes_of(span)}
    timeline = Timeline(
        request_id="id", method="POST", route="/", operation="chat", arrived_at=0, arrived_unix_ns=0
    )
    for seen in proxy.service.recorder.recent.requests:
        found |= {f"attribute {name}" for name in request_attributes(timeline, seen.record)}
    (state := (await proxy.get("/admin/status")).json)["last_reload"] = msgspec.to_builtins(
        Reload(0, None)
    )
    found |= {*keys_in(state, "status ", named_by_users=["dispatches"])}
    assert_pinned(["header", "route", "metric", "span", "attribute", "status"], found)


def test_records_of_version_one_open_whole():
    """Written by `serve`: a split, a reply that is not streamed, errors, a stall and a retry."""
    path = PINNED.with_name("records_v1.jsonl")
    _, *written = map(json.loads, path.read_text().splitlines())
    read = [json.loads(msgspec.json.encode(record)) for record in RecordReader([path])]
    assert all(ours.items() <= theirs.items() for ours, theirs in zip(written, read, strict=True))

    findings = json.loads(run("report", path, "--json").stdout)
    assert findings["classes"]["all classes"]["requests"] == 7
    assert (findings["stalls"]["count"], findings["pools"]["fallbacks"]) == (1, 1)
    assert "Simulated: " in run("simulate", "--workload", path).stdout
