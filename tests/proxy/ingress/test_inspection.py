"""Sizes and prefix hashes of every shape of prompt."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.ingress.body_edits import with_usage
from proxy.ingress.inspection import Look, inspect
from proxy.ingress.prompt_key import ATTACHMENT_TOKENS
from proxy.ingress.routes import RouteTable
from tests.support.wire import CHAT, chat, text

LONG = text(6000, seed=0)
TOOLS = [{"type": "function", "function": {"name": "find", "description": text(400, seed=1)}}]


def look(body, path=CHAT, **spelling):
    return inspect(RouteTable().find("POST", path), json.dumps(body, **spelling).encode(), 0.0)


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
    assert one.text_bytes < 100 and one.other_tokens == ATTACHMENT_TOKENS


@pytest.mark.parametrize(
    ("value", "text_bytes", "other_tokens", "num_choices"),
    [("abc", 3, 0, 1), (["ab", "cd"], 5, 0, 2), ([7, 8, 9], 0, 3, 1), ([[7, 8], [9]], 1, 3, 2)],
)
def test_every_form_of_completion_prompt_is_sized(value, text_bytes, other_tokens, num_choices):
    request = look({"prompt": value}, "/v1/completions").request
    assert (request.prompt.text_bytes, request.prompt.other_tokens) == (text_bytes, other_tokens)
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
    assert isinstance(look(body), Look)


@pytest.mark.parametrize(
    "options", [b"", b',"stream_options":null', b',"stream_options":{"include_usage":false}']
)
def test_asking_for_usage_changes_only_its_own_key(options):
    kept = b'{"z":1.50,"schema":{"z": 1e3, "a": "\\u00e9"}'
    assert with_usage(kept + options + b"}") == kept + b',"stream_options":{"include_usage":true}}'
    assert with_usage(b'{"stream_options":{"include_usage":true}}') is None
