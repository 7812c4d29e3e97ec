"""Counting tokens in real servers' streams, however the network cuts them."""

import json
from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from proxy.protocol import sse
from proxy.protocol.routes import Api
from proxy.relay.token_shortcut import TokenShortcut
from proxy.relay.usage import note_whole_reply
from tests.support.offline_relay import chunked, relay_reads
from tests.support.wire import DONE, ROLE, STOP, WORD, delta, fixture
from tracing.timeline import Answer

# name: API, choices, token events, prompt tokens, output tokens
STREAMS = {
    "chat_stream_usage.sse": (Api.OPENAI, 1, 4, 34, 5),
    "chat_stream_no_usage.sse": (Api.OPENAI, 1, 4, None, None),
    "chat_stream_continuous_usage.sse": (Api.OPENAI, 1, 4, 34, 5),
    "chat_stream_n2.sse": (Api.OPENAI, 2, 16, 34, 16),
    "chat_stream_tool_call.sse": (Api.OPENAI, 1, 8, 34, 30),
    "completions_stream_usage.sse": (Api.OPENAI, 1, 8, 4, 8),
    "llamacpp_chat_stream.sse": (Api.OPENAI, 1, 4, 34, 5),
    "transformers_serve_chat_stream.sse": (Api.OPENAI, 1, 4, 34, 5),
    "responses_stream.sse": (Api.RESPONSES, 1, 4, 34, 5),
    "messages_stream.sse": (Api.ANTHROPIC, 1, 4, 34, 5),
}

OFFSETS = st.lists(st.integers(0, 6000), max_size=30)


def cut(data, offsets):
    edges = sorted({0, len(data), *(offset % len(data) for offset in offsets)})
    return [data[start:end] for start, end in pairwise(edges)]


def counts(answer):
    return answer.num_events, answer.prompt_tokens, answer.output_tokens


@pytest.mark.parametrize("name", STREAMS)
@given(
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    field=st.sampled_from([b"data: ", b"data:"]),
    comment=st.sampled_from([b"", b": ping\n\n"]),
    chunk_offsets=OFFSETS,
    read_offsets=OFFSETS,
)
@example(newline=b"\r\n", field=b"data:", comment=b"", chunk_offsets=range(6000), read_offsets=[])
def test_any_split_gives_the_same_bytes_and_the_same_count(
    name, newline, field, comment, chunk_offsets, read_offsets
):
    api, num_choices, *expected = STREAMS[name]
    stream = fixture(name).replace(b"data: ", field).replace(b"\n\n", b"\n\n" + comment)
    stream = stream.replace(b"\n", newline)
    wire = b"".join(map(chunked, cut(stream, chunk_offsets)))
    result = relay_reads(cut(wire, read_offsets), api, num_choices)
    assert (result.body, result.error) == (stream, None)
    assert counts(result.answer) == tuple(expected)


TEXTS = st.text(alphabet='ab "\\\n\r日🙂{}', max_size=12) | st.just("long " * 300)
EVENTS = st.lists(st.tuples(st.sampled_from(["content"] * 4 + ["reasoning", "other"]), TEXTS))


@given(EVENTS, st.sets(st.integers(0, 40)), OFFSETS)
def test_the_shortcut_and_the_ordinary_way_agree(events, joins, offsets):
    """Most reads are one whole event, as from a live engine; some are joined and some cut."""
    stream = [ROLE, WORD, *(delta(**{field: text}) for field, text in events), STOP]
    reads = [b""]
    for number, event in enumerate(stream):
        pieces = cut(chunked(event), offsets[number : number + 1] if number % 3 == 2 else [])
        if number in joins:
            reads[-1] += pieces.pop(0)
        reads += pieces
    result = relay_reads(filter(None, reads))
    assert (result.body, result.error) == (b"".join(stream), None)
    assert result.answer.num_events == 1 + sum(f != "other" and t != "" for f, t in events)


@pytest.mark.parametrize("name", ["chat_stream_usage.sse", "messages_stream.sse"])
def test_vllms_own_tokens_take_the_shortcut(name, monkeypatch):
    taken, take = [], TokenShortcut.take
    monkeypatch.setattr(TokenShortcut, "take", lambda *a: taken.append(take(*a)) or taken[-1])
    events = [event + b"\n\n" for event in fixture(name).split(b"\n\n")[:-1]]
    result = relay_reads(map(chunked, events), STREAMS[name][0])
    assert result.body == fixture(name) and result.answer.num_events == 4
    assert taken.count(True) == 3


def test_a_chunk_whose_size_line_came_apart_is_not_mistaken_for_a_whole_one():
    padded = WORD + b"\r\n: " + b"x" * (0x100 - 6) + b"\n\n"
    first_digit, rest = chunked(padded)[:1], chunked(padded)[1:]
    lookalike, rest = rest[: len(chunked(WORD))], rest[len(chunked(WORD)) :]
    assert lookalike == chunked(WORD)
    result = relay_reads([chunked(WORD) + first_digit, lookalike, rest, chunked(STOP)])
    assert (result.body, result.error) == (WORD + padded + STOP, None)


@pytest.mark.parametrize(
    "fields",
    [{"reasoning": "hm"}, {"reasoning_content": "hm"}, {"tool_calls": [{"index": 0}]}],
)
def test_the_first_token_may_be_reasoning_or_a_tool_call_but_not_a_role(fields):
    reads = map(chunked, [ROLE, b": comment\n\n", delta(**fields), WORD, STOP])
    assert list(relay_reads(reads).answer.token_times[0]) == [3, 4]


def test_an_event_that_cannot_be_read_is_relayed_all_the_same():
    stream = (
        b'data: {"choices":7}\n\ndata: \xff{\n\ndata: {"choices":\ndata: [{"text":"a"}]}\n\n' + DONE
    )
    result = relay_reads([chunked(stream)])
    assert (result.body, result.answer.num_events) == (stream, 1)


def with_long_closing_event(size_bytes):
    start, mark, end = fixture("responses_stream.sse").rpartition(b"Hugging Face:")
    return start + mark + b"a" * size_bytes + end


def test_a_closing_event_of_megabytes_is_read_like_any_other():
    stream = with_long_closing_event(5_000_000)
    reads = map(chunked, cut(stream, range(0, len(stream), 65_536)))
    result = relay_reads(reads, Api.RESPONSES)
    assert (result.body == stream, result.error, result.answer.output_tokens) == (True, None, 5)


@given(read_bytes=st.integers(1, 3000), missing_bytes=st.sampled_from([0, 0, 10, 3000]))
def test_a_closing_event_too_large_to_hold_ends_the_stream_once_it_is_whole(
    read_bytes, missing_bytes
):
    stream = with_long_closing_event(9000)
    stream = stream[: len(stream) - missing_bytes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sse, "MAX_EVENT_BYTES", 2000)
        reads = map(chunked, cut(stream, range(0, len(stream), read_bytes)))
        result = relay_reads(reads, Api.RESPONSES)
    if missing_bytes:
        assert result.error.code == "backend_broke_off"
    else:
        assert (result.body, result.error) == (stream, None)


def test_a_stream_with_one_of_two_choices_finished_is_broken():
    result = relay_reads(
        [chunked(WORD + delta(index=1, content="b") + delta("stop"))], num_choices=2
    )
    assert result.error.code == "backend_broke_off"


@pytest.mark.parametrize(
    ("name", "expected", "reasons"),
    [
        ("chat.json", (34, 5), ["stop"]),
        ("chat_n2.json", (34, 16), ["length", "length"]),
        ("completions.json", (4, 8), ["length"]),
        ("responses.json", (34, 5), ["completed"]),
        ("messages.json", (34, 5), ["end_turn"]),
    ],
)
def test_usage_is_read_from_whole_replies(name, expected, reasons):
    note_whole_reply(answer := Answer(), fixture(name))
    assert (counts(answer)[1:], answer.finish_reasons) == (expected, reasons)


def test_anthropics_prompt_length_includes_what_was_cached():
    usage = {"input_tokens": 5, "cache_read_input_tokens": 90, "cache_creation_input_tokens": 32}
    note_whole_reply(answer := Answer(), json.dumps({"usage": usage}).encode())
    assert (answer.prompt_tokens, answer.cached_tokens) == (127, 90)


@given(OFFSETS)
def test_hiding_usage_gives_what_vllm_sends_when_not_asked_for_it(offsets):
    asked, not_asked = fixture("chat_stream_usage.sse"), fixture("chat_stream_no_usage.sse")
    asked = asked.replace(b"969f096c7dc0e9b5", b"aa3f056446d05bfb")  # the two replies' ids
    result = relay_reads(map(chunked, cut(asked, offsets)), hides_usage=True)
    assert (result.body, result.answer.output_tokens) == (not_asked, 5)
