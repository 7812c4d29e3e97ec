"""Structured output and forced tool calls, on random weights, so that only the grammar helps."""

import asyncio
import json
import threading
from types import SimpleNamespace

import jsonschema
import pytest

from backends.engine.model import grammars
from backends.engine.model.loading import load_engine
from backends.engine.settings import EngineSettings
from tests.backends.engine.serving import serve, simulated
from tests.support.models import END_TOKEN, byte_tokenizer, real_tokenizer, save_tinier, scripted
from tests.support.waiting import eventually

MESSAGES = [{"role": "user", "content": "Go on."}]


def record(**properties):
    fields = {"properties": properties, "required": list(properties)}
    return {"type": "object", "additionalProperties": False} | fields


TREE = record(leaf={"type": "boolean"}, kids={"type": "array", "items": {"$ref": "#"}})
SCHEMAS = [
    record(name={"type": "string"}, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(colour={"enum": ["red", "grün", '"海"', 3, None]}),
    {"type": "array", "items": {"type": "number", "exclusiveMinimum": 0}, "minItems": 2},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}, ok={"const": True}),
    {"anyOf": [record(a={"type": "null"}), {"type": "string", "minLength": 2, "maxLength": 5}]},
    {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": "x"}], "items": False},
    {"$defs": {"n": {"type": "integer", "multipleOf": 5}}} | record(n={"$ref": "#/$defs/n"}),
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 2},
    TREE,
]
TOOLS = [
    {"type": "function", "function": {"name": "get", "parameters": SCHEMAS[1]}},
    {"type": "function", "function": {"name": "get_time"}},
]


def hurry(texts='"]},', tokenizer=None):
    """A `logit_bias` for closing what is open, which random weights would seldom do."""
    tokens = (tokenizer or real_tokenizer()).convert_tokens_to_ids(list(texts))
    return {str(token): 9 for token in [*tokens, END_TOKEN]}


def structured(schema, **fields):
    response_format = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    return {"messages": MESSAGES, "response_format": response_format, "max_tokens": 40} | fields


@pytest.mark.parametrize("schema", SCHEMAS)
async def test_twenty_seeded_answers_validate_or_end_by_length(tiny_front, schema):
    reply = await tiny_front.ask(structured(schema, n=20, seed=1, logit_bias=hurry()))
    whole = [c["message"]["content"] for c in reply.json["choices"] if c["finish_reason"] == "stop"]
    assert len(whole) >= 10
    for text in whole:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


async def test_json_object_gives_an_object_even_before_min_tokens(tiny_front):
    body = {"messages": MESSAGES, "response_format": {"type": "json_object"}, "min_tokens": 50}
    reply = await tiny_front.ask(body | {"logit_bias": hurry('"}1'), "seed": 0})
    assert isinstance(json.loads(reply.json["choices"][0]["message"]["content"]), dict)


def doubling(depth):
    defs = {
        f"d{n}": {"allOf": [{"anyOf": [record(a={"$ref": f"#/$defs/d{n + 1}"})] * 2}] * 2}
        for n in range(depth)
    }
    return {"$defs": defs | {f"d{depth}": {"type": "string"}}, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "banana"}, "banana"),
        ({"type": "string", "pattern": "("}, "cannot be enforced"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"enum": [f"value {n}" for n in range(50_000)]}, "over 256 KiB"),
        ({"type": "integer", "multipleOf": 999_983}, "more than five digits"),
        ({"anyOf": [{"properties": {f"p{n}": {}}} for n in range(3000)]}, "too big"),
        (doubling(30), "cannot be enforced"),
        ("text", "json_schema.schema` is invalid"),
    ],
)
async def test_a_bad_or_enormous_schema_gets_a_400(tiny_front, schema, words):
    reply = await tiny_front.ask(structured(schema, stream=True))
    assert reply.status == 400 and words in reply.json["error"]["message"]


async def test_a_schema_that_takes_too_long_to_compile_gets_a_400(tiny_front, monkeypatch):
    gate = threading.Event()
    monkeypatch.setattr(grammars, "_compile", lambda *_: gate.wait(60))
    monkeypatch.setattr(grammars, "_MAX_COMPILE_S", 0.01)
    reply = await tiny_front.ask(structured(SCHEMAS[0]))
    gate.set()
    assert reply.status == 400 and "did not compile" in reply.json["error"]["message"]


async def test_a_slow_grammar_holds_up_no_other_answer(tiny_front, monkeypatch):
    body = structured(SCHEMAS[3], seed=3)
    unhurried = (await tiny_front.ask(body)).json["choices"]
    gate, compute = threading.Event(), grammars._Matcher._compute_mask
    monkeypatch.setattr(
        grammars._Matcher, "_compute_mask", lambda *given: gate.wait(60) and compute(*given)
    )
    slow = tiny_front.start(body)
    await eventually(lambda: tiny_front.scheduler.running)
    other = await tiny_front.ask({"messages": MESSAGES, "max_tokens": 8, "ignore_eos": True})
    assert other.json["usage"]["completion_tokens"] == 8 and not slow.done()
    gate.set()
    assert (await slow).json["choices"] == unhurried


async def test_a_grammar_that_fails_midway_is_an_error_and_not_a_stop(tiny_front, monkeypatch):
    monkeypatch.setattr(
        grammars._Matcher, "advance", lambda self, _, real=grammars._Matcher.advance: real(self, 1)
    )
    body = structured(SCHEMAS[0])
    whole, streamed = await asyncio.gather(*map(tiny_front.ask, [body, body | {"stream": True}]))
    assert whole.status == 400 and "cannot be enforced" in whole.json["error"]["message"]
    assert b'{"error":' in streamed.body and b'"stop"' not in streamed.body


async def test_a_simulated_server_refuses_a_schema(lab):
    reply = await (await serve(lab, simulated())).ask(structured(SCHEMAS[0]))
    assert reply.status == 400 and "simulated" in reply.json["error"]["message"]


def template(call, ending=""):
    """A chat template that writes each call in this way."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{{ m.role }}: {{ m.content }}{{ m.tool_call_id }}{% for c in m.tool_calls or [] %}"
        f"{call}{{% endfor %}}{{% endfor %}}{ending}"
    )


NO_THINKING = "{% if enable_thinking is false %}<think></think>{% endif %}"
FAMILIES = {
    "no tools in the template": (
        "{% for m in messages %}{{ m.content }}{% endfor %}",
        [],
        "<tool_call>\n{",
    ),
    "qwen3": (
        template("<tool_call>{{ c.function | tojson }}</tool_call>", NO_THINKING),
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
        "<tool_call>\n{",
    ),
    "llama": (template('{"parameters": {{ c.function.arguments | tojson }} }'), [], '{"name"'),
    "mistral": (
        template("[TOOL_CALLS]{{ c.function | tojson }}{{ c.id }}"),
        ["[TOOL_CALLS]"],
        "[TOOL_CALLS][{",
    ),
    "later mistral": (
        template("[TOOL_CALLS]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}"),
        ["[TOOL_CALLS]", "[ARGS]"],
        "[TOOL_CALLS]get",
    ),
}


async def family(lab, folder, name):
    chat_template, markers, _ = FAMILIES[name]
    tokenizer = byte_tokenizer(chat_template=chat_template)
    tokenizer.add_tokens(markers, special_tokens="mistral" in name)
    folder = save_tinier(folder, tokenizer=tokenizer, max_position_embeddings=2048)
    engine = load_engine(EngineSettings(folder, device="cpu", cache_mb=2))
    return SimpleNamespace(front=await serve(lab, engine), tokenizer=tokenizer)


@pytest.mark.parametrize("name", FAMILIES)
async def test_a_forced_call_is_in_the_familys_format_and_can_be_followed_up(lab, tmp_path, name):
    model = await family(lab, tmp_path, name)
    body = {"messages": MESSAGES, "tools": TOOLS, "reasoning_effort": "none", "seed": 0}
    body |= {"logit_bias": hurry("]", model.tokenizer), "return_token_ids": True, "max_tokens": 300}
    required = await model.front.ask(body | {"tool_choice": "required", "n": 6})
    named = await model.front.ask(body | {"tool_choice": TOOLS[0]})
    for choice in required.json["choices"] + named.json["choices"]:
        assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
        assert model.tokenizer.decode(choice["token_ids"]).startswith(FAMILIES[name][2])
        for call in (each["function"] for each in choice["message"]["tool_calls"]):
            schema = SCHEMAS[1] if call["name"] == "get" else {"const": {}}
            jsonschema.validate(json.loads(call["arguments"]), schema)
    [call] = (message := named.json["choices"][0]["message"])["tool_calls"]
    assert call["function"]["name"] == "get"

    result = {"role": "tool", "tool_call_id": call["id"], "content": "a rainbow"}
    follow_up = await model.front.ask(
        body | {"messages": [*MESSAGES, message, result], "max_tokens": 1}
    )
    prompt = model.tokenizer.decode(follow_up.json["prompt_token_ids"])
    assert "get_time" in prompt and "a rainbow" in prompt and '{"colour": ' in prompt
    assert "mistral" not in name or call["id"] not in prompt


async def test_a_constrained_answer_may_reason_first(lab, tmp_path):
    model = await family(lab, tmp_path, "qwen3")
    think, end_think = model.tokenizer.convert_tokens_to_ids(["<think>", "</think>"])
    body = structured(SCHEMAS[1], logit_bias={str(think): 30, str(end_think): 4}, seed=0, n=4)
    reply = (await model.front.ask(body | {"max_tokens": 100})).json
    assert any(choice["message"].get("reasoning") for choice in reply["choices"])
    for choice in reply["choices"]:
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMAS[1])
    unthinking = (await model.front.ask(body | {"reasoning_effort": "none"})).json
    assert "completion_tokens_details" not in unthinking["usage"]


async def test_each_api_gives_reasoning_apart(lab, tmp_path):
    model = await family(lab, tmp_path, "qwen3")
    scripted(model.front.engine, "<think>\nHmm.\n</think>\n\nYes.", model.tokenizer)
    chat = (await model.front.ask({"messages": MESSAGES})).json
    assert chat["choices"][0]["message"] == {
        "role": "assistant",
        "reasoning": "Hmm.",
        "content": "Yes.",
    }
    assert chat["usage"]["completion_tokens_details"]["reasoning_tokens"] > 2
    thinking, text = (await model.front.ask({"messages": MESSAGES}, "/v1/messages")).json["content"]
    assert (thinking["thinking"], text["text"]) == ("Hmm.", "Yes.")
    output = (await model.front.ask({"input": "Go on."}, "/v1/responses")).json["output"]
    items = [(item["type"], item["content"][0]["text"]) for item in output]
    assert items == [("reasoning", "Hmm."), ("message", "Yes.")]


@pytest.mark.parametrize(
    ("begun", "rest", "expected"),
    [
        ("", "<think>a</think> b", {"reasoning": "a", "content": "b"}),
        ("<think>\nSo", " then\n</think>\n\nNo", {"reasoning": " then", "content": "No"}),
        ("<think>So</think>\n\nNo", " <think>", {"content": " <think>"}),
    ],
)
async def test_a_chat_goes_on_from_the_state_of_its_given_tokens(
    lab, tmp_path, begun, rest, expected
):
    model, body = await family(lab, tmp_path, "qwen3"), {"messages": MESSAGES, "tools": TOOLS}
    scripted(model.front.engine, rest, model.tokenizer)
    tokens = (await model.front.ask(body, "/tokenize")).json["tokens"] + model.tokenizer.encode(
        begun
    )
    body |= {"kv_transfer_params": {"prompt_token_ids": tokens}, "return_token_ids": True}
    reply = (await model.front.ask(body)).json
    assert reply["prompt_token_ids"] == tokens
    assert reply["choices"][0]["message"] == {"role": "assistant"} | expected
