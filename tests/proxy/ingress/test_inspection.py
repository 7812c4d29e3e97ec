"""Sizes and prefix hashes of every shape of prompt."""

import json
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.ingress import prompts
from proxy.ingress.inspection import BodyOptions, Inspection, inspect
from proxy.ingress.preparation import prepare
from proxy.protocol.body_edits import with_usage
from proxy.protocol.routes import RouteTable
from tests.support.wire import CHAT, chat, text

LONG = text(6000, seed=0)
TOOLS = [{"type": "function", "function": {"name": "find", "description": text(400, seed=1)}}]


def look(body, path=CHAT, **spelling):
    return inspect(
        json.dumps(body, **spelling).encode(), BodyOptions(RouteTable().find("POST", path))
    )


def prompt(body, path=CHAT, **spelling):
    return look(body, path, **spelling).request.prompt


def leads(earlier, later):
    return len(earlier.blocks) > 5 and later.blocks[: len(earlier.blocks)] == earlier.blocks


def test_each_turn_with_its_tool_calls_is_a_prefix_of_the_next():
    call = {"id": "1", "function": {"name": "find", "arguments": text(900, seed=2)}}
    messages = [
        {"role": "system", "content": LONG},
        {"role": "user", "content": text(900, seed=3)},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": text(900, seed=4)},
    ]
    turns = [prompt(chat(messages=messages[:count], tools=TOOLS)) for count in range(1, 5)]
    for earlier, later in pairwise(turns):
        assert leads(earlier, later) and len(later.blocks) > len(earlier.blocks)
    assert len({turn.system_hash for turn in turns}) == 1


def test_spelling_that_changes_no_token_changes_no_hash():
    plain = chat("日本" * 900, system=LONG)
    parts = [{"type": "text", "text": "日本" * 900, "cache_control": {"type": "ephemeral"}}]
    in_parts = chat(messages=[plain["messages"][0], {"content": parts, "role": "user"}])
    assert prompt(plain) == prompt(in_parts) == prompt(plain, ensure_ascii=False, indent=2)


def test_anthropic_and_responses_conversations_have_prefixes_too():
    def messages(serial, *turns):
        system = [
            {"type": "text", "text": t} for t in (f"x-anthropic-billing-header: {serial}", LONG)
        ]
        return prompt(chat(*turns) | {"system": system}, "/v1/messages")

    assert leads(messages(1, "Hi"), messages(2, "Hi", "Hello", LONG))
    first = prompt({"instructions": "Be brief.", "input": LONG}, "/v1/responses")
    items = chat(LONG, "Done.", "More")["messages"]
    assert leads(first, prompt({"instructions": "Be brief.", "input": items}, "/v1/responses"))


@pytest.mark.parametrize("change", [{"model": "lora"}, {"cache_salt": "s"}, {"tools": TOOLS}])
def test_prompts_that_share_no_cache_share_no_hash(change):
    assert not set(prompt(chat(LONG)).blocks) & set(prompt(chat(LONG) | change).blocks)


def test_prompts_that_part_late_are_told_apart_with_few_blocks():
    shared = text(2_000_000, seed=5)
    one, other = (prompt(chat(shared + text(20_000, seed))) for seed in (6, 7))
    assert one.blocks[:-6] == other.blocks[:-6] and one.blocks[-1] != other.blocks[-1]
    assert len(one.blocks) < 1000


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image_url", "image_url": {"url": "data:image/png;base64," + data}},
        lambda data: {"type": "image", "source": {"type": "base64", "data": data}},
        lambda data: {"type": "input_audio", "input_audio": {"data": data}},
    ],
)
def test_an_attachment_is_keyed_by_its_content_but_not_sized_by_it(part):
    one, same, other = (prompt(chat([part(text(500_000, seed))])) for seed in (1, 1, 2))
    assert one.blocks == same.blocks != other.blocks
    assert one.text_bytes < 100 and [count for _, count in one.attachments] == [1]


@pytest.mark.parametrize(
    ("value", "text_bytes", "num_token_ids", "num_choices"),
    [("abc", 3, 0, 1), (["ab", "cd"], 5, 0, 2), ([7, 8, 9], 0, 3, 1), ([[7, 8], [9]], 1, 3, 2)],
)
def test_every_form_of_completion_prompt_is_sized(value, text_bytes, num_token_ids, num_choices):
    request = look({"prompt": value}, "/v1/completions").request
    assert (request.prompt.text_bytes, request.prompt.num_token_ids) == (text_bytes, num_token_ids)
    assert request.num_choices == num_choices


def test_the_output_cap_is_found_under_each_of_its_names():
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"):
        assert look({name: 9}).request.max_tokens == 9
    assert look({"max_tokens": -1}).request.max_tokens is None
    assert look({"input": [1, 2]}, "/v1/embeddings").request.max_tokens == 0


FIELDS = st.sampled_from(
    ["messages", "input", "prompt", "tools", "system", "role", "type", "source", "image_url", "n"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=3),
)


@given(st.dictionaries(FIELDS, VALUES))
def test_no_json_object_fails_the_look(body):
    assert isinstance(look(body), Inspection)


@pytest.mark.parametrize(
    "options", [b"", b',"stream_options":null', b',"stream_options":{"include_usage":false}']
)
def test_asking_for_usage_changes_only_its_own_key(options):
    kept = b'{"z":1.50,"schema":{"z": 1e3, "a": "\\u00e9"}'
    assert with_usage(kept + options + b"}") == kept + b',"stream_options":{"include_usage":true}}'
    assert with_usage(b'{"stream_options":{"include_usage":true}}') is None


def conversation(num_messages, marked=(), seed=0):
    """As Claude Code spells it: a marked message has blocks, and any other a string."""
    messages = chat(*(text(300, seed + n) for n in range(num_messages)), system=LONG)["messages"]
    for place in marked:
        block = {"type": "text", "text": messages[place]["content"], "cache_control": {"a": "b"}}
        messages[place] = messages[place] | {"content": [block]}
    return chat(messages=messages, tools=[TOOLS[0] | ({"cache_control": {}} if marked else {})])


def test_a_conversation_keeps_its_prefix_while_its_cache_marks_move():
    turns = [prompt(conversation(count, marked=(0, -3, -1))) for count in range(3, 60, 2)]
    assert all(leads(earlier, later) for earlier, later in pairwise(turns))
    assert turns[-1] == prompt(conversation(59))


def test_only_the_new_messages_of_a_turn_are_decoded(monkeypatch):
    prompt(conversation(200, marked=[-1]))
    decoded, decode = [], prompts.decode
    monkeypatch.setattr(prompts, "decode", lambda raw: decoded.append(raw) or decode(raw))
    prompt(conversation(202, marked=[-1]))
    assert len(decoded) < 20


CONTENTS = st.sampled_from(["", "a", "日本" * 40, LONG, [{"image_url": "a"}], [1, 2], None])
MESSAGES = st.fixed_dictionaries({"role": st.sampled_from(["user", "system"]), "content": CONTENTS})
CHANGES = st.sampled_from(
    [{}, {"model": "b"}, {"tools": TOOLS}, {"system": "s"}, {"cache_salt": 1}]
)


@given(st.lists(MESSAGES | st.just({}), min_size=8, max_size=30), st.integers(0, 30), CHANGES)
def test_what_was_read_before_changes_no_result(messages, num_before, change):
    prompt({"messages": messages[:num_before]})
    body = {"messages": messages} | change
    not_strict = body | {"temperature": float("nan")}  # so it is decoded whole
    assert prompt(body) == prompt(body) == prompt(not_strict)


def test_the_opening_is_known_on_every_turn_whatever_the_model():
    first, later = prompt(conversation(1, [-1])), prompt(conversation(41) | {"model": "other"})
    assert first.opening_hash == later.opening_hash != prompt(conversation(1, seed=9)).opening_hash
    assert prompt(conversation(41) | {"cache_salt": "s"}).opening_hash == first.opening_hash
    bare = prompt(chat(messages=[{"role": "system", "content": LONG}], tools=TOOLS))
    assert first.system_bytes == later.system_bytes == bare.key_bytes


BILLING = "x-anthropic-billing-header: cc_version=2.1.3.a1f; cc_entrypoint=cli; cch={};"


@pytest.mark.parametrize("joint", ["", " ", "\n", "\n\n"])
def test_a_billing_line_hides_nothing_that_is_joined_to_it(joint):
    assert prompt(chat(system=BILLING.format("0a") + joint + LONG)) == prompt(chat(system=LONG))


def test_a_billing_line_that_the_engine_keeps_parts_the_prompts():
    def read(serial):
        body = json.dumps(chat(LONG) | {"system": BILLING.format(serial)}).encode()
        route = RouteTable().find("POST", "/v1/messages")
        return inspect(body, BodyOptions(route, keeps_billing_line=True)).request.prompt

    assert read(1) == read(1) and not set(read(1).blocks) & set(read(2).blocks)
    assert read(1).system_hash == read(2).system_hash


@pytest.mark.parametrize(
    ("start", "item", "end"),
    [
        (b'"messages":[', b"{},", b"{}]"),
        (b'"messages":[{"content":[', b'{"image_url":"a"},', b"{}]}]"),
        (b'"tools":[', b"[[[[]]]],", b"[]]"),
        (b'"messages":[', b"null,", b"null]"),
        (b"", b'"k":"",', b'"k":""'),
    ],
)
def test_a_body_of_countless_small_values_takes_little_memory(start, item, end, monkeypatch):
    monkeypatch.setattr("proxy.protocol.json_body._MAX_VALUES", 20_000)  # tracing is slow
    body = b'{"model":"m","stream":true,%b%b%b}' % (start, item * (3_000_000 // len(item)), end)
    tracemalloc.start()
    prepared = prepare(BodyOptions(RouteTable().find("POST", CHAT)), body)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    request = prepared.inspection.request
    assert (request.model, request.streamed, request.prompt.text_bytes) == ("m", True, len(body))
    assert prepared.body is body and peak_bytes < len(body)


def test_many_attachments_make_no_long_key():
    read = prompt(chat([{"image_url": "a"}] * 20_000))
    assert read.attachments == ((("image", 0), 20_000),) and read.key_bytes < 2_000_000


def test_a_long_text_is_read_however_many_commas_it_has():
    assert prompt(chat('{"a":[1,2]},' * 300_000)).blocks


def test_a_string_that_never_closes_is_searched_only_once():
    body = b'{"a":"' + b'\\",' * 1_000_000
    assert inspect(body, BodyOptions(RouteTable().find("POST", CHAT))).code == "invalid_json"


def forwarded(body, path=CHAT):
    options = BodyOptions(RouteTable().find("POST", path))
    return prepare(options, json.dumps(body).encode())


@pytest.mark.parametrize("name", ["kv_transfer_params", "ec_transfer_params", "bootstrap_host"])
def test_control_fields_are_dropped_wherever_an_engine_would_read_them(name):
    def places(fields):
        return [fields, {"vllm_xargs": fields}, {"sampling_params": {"extra_args": fields}}]

    for sent, kept in zip(places({name: {"host": "h"}, "a": 1}), places({"a": 1}), strict=True):
        assert json.loads(forwarded(sent).body) == kept


def test_lmcache_options_pass():
    options = {"lmcache.tag.user": "a", "lmcache.skip_save": True}
    body = {"kv_transfer_params": options}
    assert forwarded(body).body == json.dumps(body).encode()
    assert (
        json.loads(forwarded({"kv_transfer_params": options | {"remote_host": "h"}}).body) == body
    )


def test_control_fields_cannot_hide_among_countless_values():
    hidden = {"vllm_xargs": {"ec_transfer_params": {}, "a": [{}] * 600_000}}
    assert forwarded(hidden).status == 413


@pytest.mark.parametrize("path", ["/tokenize", "/v1/detokenize", "/v1/messages/count_tokens"])
def test_counting_tokens_is_no_prefill(path):
    request = look(chat(LONG), path).request
    assert (request.model, request.prompt.text_bytes, request.max_tokens) == (chat()["model"], 0, 0)
