"""Getting spans to a collector, and living without one."""

import asyncio
import ssl
import time
from array import array
from collections import Counter
from email.utils import formatdate
from random import Random

import grpc
import pytest
import trustme
from google.protobuf.any_pb2 import Any
from google.protobuf.duration_pb2 import Duration
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from proxy.config.reader import ConfigError
from proxy.config.setup import Source
from tests.support.collector import Collector, gaps_us
from tests.support.scripted_server import silence, status, words
from tests.support.waiting import eventually
from tests.support.wire import STOP, WORD
from tests.tracing.test_timeline import timeline
from tracing.destination import find_destination
from tracing.figures import whole_record_of
from tracing.settings import TracingSettings
from tracing.spans import encode_spans
from tracing.tracer import Tracer


async def test_200_answers_of_32_000_tokens_arrive_whole_through_the_proxy(lab):
    """Tokens that come in one read have gaps of 0; the next test has gaps of their real size."""
    server = await lab.server(lambda call: call.send(WORD * 32_000, STOP))
    proxy, collector = await lab.traced_proxy([server], {"schedule_delay_ms": 600_000})
    for _ in range(200):
        assert (await proxy.ask()).is_ok
    await proxy.service.recorder.close()
    assert [len(gaps_us(trace.attributes)) for trace in collector.traces.values()] == [31_999] * 200


async def start_grpc(lab, collector):
    """With gRPC's own default limit, which is 4 MiB."""

    async def export(payload, context):
        collector.keep(payload)
        return b""

    return await serve_grpc(lab, export)


async def serve_grpc(lab, export):
    server, service = grpc.aio.server(), "opentelemetry.proto.collector.trace.v1.TraceService"
    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    lab.stack.push_async_callback(server.stop, None)
    return f"http://127.0.0.1:{port}"


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
async def test_200_long_answers_that_end_at_once_all_fit_a_4_mib_limit(lab, protocol):
    collector, rng, results = await lab.start(Collector()), Random(0), Counter()
    url = await start_grpc(lab, collector) if protocol == "grpc" else collector.url
    settings = TracingSettings(endpoint=url, protocol=protocol)
    tracer = Tracer(settings, find_destination(settings), results)
    moments = array("d", (step * 0.2 + rng.random() / 10 for step in range(32_000)))
    record = whole_record_of(answer := timeline(moments))
    for _ in range(200):
        tracer.export(encode_spans(answer, record, tracer.begin({}), settings))
    await eventually(lambda: results.total() == 200, limit_s=60)
    await tracer.close()
    assert results["exported"] == len(collector.traces) == 200
    for trace in collector.traces.values():
        attributes = trace.attributes
        assert gaps_us(attributes) == record.gaps_us
        assert max(len(value) for value in attributes.values() if isinstance(value, str)) < 30_010


async def test_a_dead_collector_costs_no_request_and_bounded_memory(lab):
    dead = await lab.server(silence)
    tracing = {"endpoint": dead.url, "schedule_delay_ms": 1, "max_queue_mb": 0.02}
    proxy = await lab.proxy([await lab.server()], tracing=tracing)
    await proxy.ask()
    await eventually(lambda: dead.num_active)
    assert all([(await proxy.ask()).is_ok for _ in range(100)])
    assert 70 < await proxy.metric("traces_total", result="dropped") < 100
    assert len(dead.calls) == 1
    await dead.stop()


async def test_a_passing_refusal_is_retried_and_logged_once(lab, caplog):
    proxy, collector = await lab.traced_proxy([await lab.server()])
    take, collector.script = collector.script, status(503)
    reply = await proxy.ask()
    await eventually(lambda: collector.calls)
    collector.script = take
    assert await collector.trace_of(reply)

    collector.script = status(400)
    for number in (1, 2, 3):
        await proxy.ask()
        await proxy.metric_reaches("traces_total", number, result="failed")
    assert caplog.text.count("not taking spans") == 2


async def test_the_standard_variables_are_followed(lab, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(lab.folder / "ca.pem")
    collector = await lab.start(Collector(tls=tls))
    variables = {
        "EXPORTER_OTLP_TRACES_ENDPOINT": collector.url + "/as/given",
        "EXPORTER_OTLP_CERTIFICATE": str(lab.folder / "ca.pem"),
        "EXPORTER_OTLP_HEADERS": "x-team=a%20b",
        "EXPORTER_OTLP_COMPRESSION": "gzip",
        "BSP_SCHEDULE_DELAY": "10",
        "SERVICE_NAME": "edge",
        "RESOURCE_ATTRIBUTES": "zone=north",
        "TRACES_SAMPLER": "traceidratio",
        "TRACES_SAMPLER_ARG": "0.5",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    proxy = await lab.proxy([await lab.server()])
    for trace_id in ("f" * 32, "1" * 32):  # the sampler takes the lower half of all ids
        await proxy.ask(headers={"traceparent": f"00-{trace_id}-{'1' * 16}-01"})
    assert (await collector.only_trace()).root.trace_id.hex() == "1" * 32
    [call] = collector.calls
    assert (call.path, call.headers["x-team"]) == ("/as/given", "a b")
    assert call.headers["content-encoding"] == "gzip"
    assert (collector.resource["service.name"], collector.resource["zone"]) == ("edge", "north")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("BSP_MAX_QUEUE_SIZE", "-1"),
        ("EXPORTER_OTLP_TIMEOUT", "10s"),
        ("EXPORTER_OTLP_TRACES_PROTOCOL", "http/json"),
        ("EXPORTER_OTLP_COMPRESSION", "snappy"),
        ("TRACES_SAMPLER", "jaeger_remote"),
        ("TRACES_SAMPLER_ARG", "endpoint=a"),
        ("TRACES_SAMPLER_ARG", "5"),
    ],
)
async def test_an_unusable_variable_is_named_and_its_default_used(
    lab, monkeypatch, caplog, name, value
):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv(f"OTEL_{name}", value)
    proxy, collector = await lab.traced_proxy([await lab.server()])
    assert await collector.trace_of(await proxy.ask())
    assert f"OTEL_{name} is ignored" in caplog.text


@pytest.mark.parametrize("endpoint", ["jaeger:4318", "http://[", "http://:1", "https://127.0.0.1"])
def test_an_unusable_endpoint_in_a_variable_turns_the_export_off(monkeypatch, caplog, endpoint):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_CERTIFICATE", "absent.pem")
    assert Source().load(b"{}", needs_backends=False).span_destination is None
    assert "no traces are exported" in caplog.text


def test_an_unusable_endpoint_in_the_config_is_an_error():
    with pytest.raises(ConfigError, match="must start with http"):
        Source().load(b"tracing: {endpoint: 'jaeger:4318'}", needs_backends=False)


async def test_variables_meant_for_other_sdks_do_not_stop_the_start(lab, monkeypatch):
    collector = await lab.start(Collector())
    for name in (
        *("SPAN_ATTRIBUTE_COUNT_LIMIT", "ATTRIBUTE_VALUE_LENGTH_LIMIT", "PROPAGATORS"),
        *("EXPERIMENTAL_RESOURCE_DETECTORS", "RESOURCE_ATTRIBUTES", "PYTHON_CONTEXT"),
        *("EXPORTER_OTLP_HEADERS", "TRACES_EXPORTER"),
    ):
        monkeypatch.setenv(f"OTEL_{name}", "odd")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "0")
    proxy = await lab.command("--backend", (await lab.server()).url)
    assert await collector.trace_of(await proxy.ask())


async def exported_once(url, protocol="http/protobuf", num_traces=1):
    """What became of the traces of one batch."""
    settings = TracingSettings(endpoint=url, protocol=protocol, schedule_delay_ms=1)
    tracer = Tracer(settings, find_destination(settings), results := Counter())
    record = whole_record_of(answer := timeline([1, 2]))
    for _ in range(num_traces):
        tracer.export(encode_spans(answer, record, tracer.begin({}), settings))
    await eventually(lambda: results.total() == num_traces)
    await tracer.close()
    return +results


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("tracing.export._RETRY_DELAYS_S", (0.001,))


@pytest.mark.parametrize("code", [304, 400, 408, 413, 429, 500, 501, 502, 503, 504])
async def test_only_the_statuses_of_the_specification_are_retried(lab, quick_retries, code):
    collector = await lab.server(status(code, b""))
    assert await exported_once(collector.url) == {"failed": 1}
    assert len(collector.calls) == (2 if code in (429, 502, 503, 504) else 1)


@pytest.mark.parametrize("as_date", [False, True])
async def test_retry_after_is_honoured(lab, quick_retries, as_date):
    due_at = int(time.time()) + 2 if as_date else time.time() + 1
    header = formatdate(due_at, usegmt=True) if as_date else "1"
    collector = await lab.server(status(429, **{"retry-after": header}))
    await exported_once(collector.url)
    assert len(collector.calls) == 2 and time.time() >= due_at - 0.01


async def test_what_a_partial_success_rejects_is_counted_and_not_sent_again(lab, caplog):
    reply = ExportTraceServiceResponse(
        partial_success={"rejected_spans": 2, "error_message": "old"}
    )
    collector = await lab.server(status(200, reply.SerializeToString()))
    assert await exported_once(collector.url, num_traces=5) == {"exported": 4, "rejected": 1}
    assert len(collector.calls) == 1 and "rejecting some spans: old" in caplog.text


def retry_info(delay_ms):
    """A google.rpc.Status that holds a RetryInfo."""
    delay = Duration(nanos=delay_ms * 10**6).SerializeToString()
    info = b"\x0a%c%b" % (len(delay), delay)
    detail = Any(type_url="type.googleapis.com/google.rpc.RetryInfo", value=info)
    return b"\x08\x08\x1a%c%b" % (detail.ByteSize(), detail.SerializeToString())


@pytest.mark.parametrize(
    ("code", "delay_ms", "num_tries"),
    [
        ("DATA_LOSS", 0, 2),
        ("OUT_OF_RANGE", 0, 2),
        ("CANCELLED", 0, 2),
        ("INTERNAL", 0, 1),
        ("RESOURCE_EXHAUSTED", 0, 1),
        ("RESOURCE_EXHAUSTED", 200, 2),
    ],
)
async def test_only_the_grpc_codes_of_the_specification_are_retried(
    lab, quick_retries, code, delay_ms, num_tries
):
    async def refuse(payload, context):
        times.append(time.monotonic())
        details = [("grpc-status-details-bin", retry_info(delay_ms))] if delay_ms else []
        await context.abort(grpc.StatusCode[code], "no", tuple(details))

    times = []
    assert await exported_once(await serve_grpc(lab, refuse), "grpc") == {"failed": 1}
    assert len(times) == num_tries and times[-1] - times[0] >= delay_ms / 1000 - 0.01


async def test_a_reload_can_move_the_export(lab):
    server, second = await lab.server(words()), await lab.start(Collector())
    proxy, first = await lab.traced_proxy([server], {"schedule_delay_ms": 600_000})
    before = await proxy.ask()
    await proxy.samples()  # has the request recorded
    proxy.apply([server], tracing={"endpoint": second.url, "schedule_delay_ms": 10})
    await asyncio.gather(first.trace_of(before), second.trace_of(await proxy.ask()))
    assert (len(first.traces), len(second.traces)) == (1, 1)
