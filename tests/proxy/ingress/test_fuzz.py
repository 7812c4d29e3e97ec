"""Real messages with random damage must never crash what reads them."""

import json
import os
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.ingress.inspection import BodyOptions
from proxy.ingress.preparation import prepare
from proxy.protocol.errors import RequestError
from proxy.protocol.routes import INSPECTED
from proxy.protocol.sse import EventSplitter
from proxy.relay.filters import UsageHider
from proxy.relay.token_observers import ALL_OBSERVERS
from proxy.relay.usage import note_whole_reply
from tests.support.virtual_fleet import VirtualFleet
from tracing.timeline import Answer

STREAMS = [path.read_bytes() for path in sorted(Path(__file__).parents[2].glob("fixtures/*.sse"))]
NAMES = """model messages content role type prompt input system tools text source image_url n stream
max_tokens stream_options cache_salt choices delta index usage error code response metrics id
token_ids input_ids sampling_params meta_info completion_tokens"""
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("\ud800"),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(NAMES.split()), inner)
    ),
    max_leaves=12,
)
OBJECTS = (
    st.dictionaries(st.sampled_from(NAMES.split()), JSON, max_size=6)
    .map(json.dumps)
    .map(str.encode)
)
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=6)), max_size=3)
THOROUGH = settings(max_examples=int(os.getenv("TOKENLANE_FUZZ_EXAMPLES", 150)))


def damaged(data, edits):
    for place, num_lost, added in edits:
        start = int(place * len(data))
        data = data[:start] + added + data[start + num_lost :]
    return data


def read_body(data):
    for route in INSPECTED:
        if not isinstance(
            prepared := prepare(BodyOptions(route, 0.0, b"secret"), data), RequestError
        ):
            assert FLEET.scheduler.classify(prepared.inspection.request).prompt_tokens > 0
        if not isinstance(prepared := prepare(BodyOptions(route), data), RequestError):
            assert prepared.body == data


def read_stream(data):
    splitter = EventSplitter()
    events = splitter.feed(data[: len(data) // 2]) + splitter.feed(data[len(data) // 2 :])
    assert b"".join(events) + splitter.tail == data
    UsageHider().feed(events, 0.0)
    note_whole_reply(Answer(), data.removeprefix(b"data: "))
    for kind in ALL_OBSERVERS.values():
        observer = kind(Answer(), 1)
        assert sum(observer.read(event, 0.0) for event in events) <= observer.answer.num_events


FLEET = VirtualFleet()


@THOROUGH
@given(OBJECTS, EDITS)
def test_request_inspection(body, edits):
    read_body(damaged(body, edits))


@THOROUGH
@given(st.sampled_from(STREAMS) | OBJECTS.map(lambda data: b"data: %b\n\n" % data), EDITS)
def test_the_stream_observers(stream, edits):
    read_stream(damaged(stream, edits))
