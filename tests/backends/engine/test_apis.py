"""The chat, Messages and Responses APIs through the real SDKs, on scripted answers."""

import json
from itertools import groupby
from typing import Literal

import anthropic
import pydantic
import pytest

from tests.support.models import real_tokenizer, scripted
from tests.support.wire import CHAT, fixture

MESSAGES_PATH, RESPONSES = "/v1/messages", "/v1/responses"
QUESTION = [{"role": "user", "content": "Name three colours."}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": CITY}
TOOL = {"name": "weather", "description": "Today's weather.", "input_schema": CITY}
TWO_CALLS = "Let me see.\n" + "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'
    for city in ("Paris", "Kraków")
)
ARGUMENTS = [{"city": "Paris"}, {"city": "Kraków"}]


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    sure: bool


def events_of(body):
    return [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: {")]


def prompts_seen(engine):
    seen, submit = [], engine.submit
    engine.submit = lambda each: (seen.append(real_tokenizer().decode(each.tokens)), submit(each))
    return seen


@pytest.mark.parametrize(
    ("path", "body", "capture"),
    [
        (MESSAGES_PATH, {"messages": QUESTION, "max_tokens": 8}, "messages_stream.sse"),
        (RESPONSES, {"input": QUESTION[0]["content"]}, "responses_stream.sse"),
    ],
)
async def test_a_stream_has_the_events_of_vllms(tiny_front, path, body, capture):
    scripted(tiny_front.engine, "Hugging Face:")
    reply = await tiny_front.ask(body | {"stream": True}, path)
    ours, theirs = events_of(reply.body), events_of(fixture(capture))
    assert [line for line in reply.body.splitlines() if line.startswith(b"event:")] == [
        line for line in fixture(capture).splitlines() if line.startswith(b"event:")
    ]
    for our, their in zip(ours, theirs, strict=True):
        assert our.keys() == their.keys()
        for key in our.keys() - {"message", "response", "item", "item_id", "part"}:
            assert our[key] == their[key]


async def test_chat_gives_the_same_calls_streamed_and_whole(tiny_front):
    scripted(tiny_front.engine, TWO_CALLS)
    completions = tiny_front.openai.chat.completions
    body = {
        "model": "tiny",
        "messages": QUESTION,
        "tools": [{"type": "function", "function": FUNCTION}],
    }
    async with completions.stream(**body) as stream:
        streamed = await stream.get_final_completion()
    for [choice] in (streamed.choices, (await completions.create(**body)).choices):
        calls = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
        assert [json.loads(call.function.arguments) for call in calls] == ARGUMENTS
        assert len({call.id for call in calls}) == 2
    one = await completions.create(**body, parallel_tool_calls=False)
    assert len(one.choices[0].message.tool_calls) == 1
    none = await completions.create(**body, tool_choice="none")
    assert none.choices[0].message.content == TWO_CALLS


async def test_all_three_apis_make_the_same_prompt_of_a_tool_turn(tiny_front):
    scripted(tiny_front.engine, TWO_CALLS)
    prompts, options = prompts_seen(tiny_front.engine), {"model": "tiny"}

    history = [{"role": "system", "content": "Be brief."}, *QUESTION]
    chat = options | {"tools": [{"type": "function", "function": FUNCTION}]}
    said = (await tiny_front.openai.chat.completions.create(messages=history, **chat)).choices[0]
    calls = said.message.tool_calls
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sun"} for call in calls]
    await tiny_front.openai.chat.completions.create(
        messages=[*history, said.message, *results], **chat
    )

    messages = options | {"system": [{"type": "text", "text": "Be brief."}], "tools": [TOOL]}
    create = tiny_front.anthropic.messages
    async with create.stream(messages=QUESTION, max_tokens=99, **messages) as stream:
        message = await stream.get_final_message()
    text, *uses = message.content
    assert (message.stop_reason, text.text) == ("tool_use", "Let me see.")
    assert [use.input for use in uses] == ARGUMENTS
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": "Sun"} for use in uses]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    usage = (await create.create(messages=QUESTION + turns, max_tokens=9, **messages)).usage
    counted = await create.count_tokens(messages=QUESTION + turns, **messages)
    assert usage.cache_read_input_tokens > 0
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens

    responses = options | {"instructions": "Be brief.", "tools": [{"type": "function"} | FUNCTION]}
    async with tiny_front.openai.responses.stream(input=QUESTION, **responses) as stream:
        response = await stream.get_final_response()
    _, *calls = response.output
    assert response.output_text == "Let me see."
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Sun"} for c in calls
    ]
    await tiny_front.openai.responses.create(
        input=QUESTION + response.output + results, **responses
    )

    assert prompts == prompts[:2] * 3
    assert TWO_CALLS in prompts[1] and prompts[1].count("<tool_response>\nSun") == 2


async def test_each_sdk_parses_a_pydantic_model(tiny_front):
    chat = await tiny_front.openai.chat.completions.parse(
        model="tiny", messages=QUESTION, response_format=Verdict
    )
    response = await tiny_front.openai.responses.parse(
        model="tiny", input="Hi", text_format=Verdict
    )
    message = await tiny_front.anthropic.messages.parse(
        model="tiny", messages=QUESTION, max_tokens=99, output_format=Verdict
    )
    parsed = chat.choices[0].message.parsed, response.output_parsed, message.parsed_output
    assert all(isinstance(each, Verdict) for each in parsed)


async def test_messages_says_why_it_stopped_and_continues_a_begun_answer(tiny_front):
    scripted(tiny_front.engine, "red, green, blue")
    prompts, body = prompts_seen(tiny_front.engine), {"model": "tiny", "messages": QUESTION}
    cut = await tiny_front.anthropic.messages.create(**body, max_tokens=1)
    assert (cut.stop_reason, cut.content[0].text) == ("max_tokens", "red")
    body["messages"] = [*QUESTION, {"role": "assistant", "content": "They are"}]
    stopped = await tiny_front.anthropic.messages.create(
        **body, max_tokens=9, stop_sequences=["ee"]
    )
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "ee")
    assert prompts[1] == prompts[0] + "They are"
    with pytest.raises(anthropic.NotFoundError) as refusal:
        await tiny_front.anthropic.messages.create(**body | {"model": "other"}, max_tokens=1)
    assert refusal.value.body["error"]["type"] == "not_found_error"


async def test_a_response_that_is_cut_off_is_incomplete(tiny_front):
    body = {"input": "Hi", "max_output_tokens": 3, "temperature": 0, "stream": True}
    body |= {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    events = events_of((await tiny_front.ask(body, RESPONSES)).body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [kind for kind, _ in groupby(event["type"] for event in events)][
        -1
    ] == "response.incomplete"
    response = events[-1]["response"]
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    logprobs = response["output"][0]["content"][0]["logprobs"]
    assert [len(entry["top_logprobs"]) for entry in logprobs] == [2, 2, 2]


async def test_token_ids_continue_an_answer_exactly(tiny_front):
    options = {"temperature": 0, "return_token_ids": True, "stream": True}
    first, *chunks = events_of(
        (await tiny_front.ask({"messages": QUESTION, "max_tokens": 12} | options)).body
    )
    prompt = events_of(fixture("chat_stream_token_ids.sse"))[0]["prompt_token_ids"]
    tokens = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert first["prompt_token_ids"] == prompt and len(tokens) == 12
    body = {"prompt": prompt + tokens[:5], "max_tokens": 7} | options
    rest = [
        e["choices"][0] for e in events_of((await tiny_front.ask(body, "/v1/completions")).body)
    ]
    assert [choice["token_ids"] for choice in rest] == [[token] for token in tokens[5:]]
    assert [choice.get("prompt_token_ids") for choice in rest] == [body["prompt"]] + [None] * 6


async def test_detokenize_undoes_tokenize(tiny_front):
    text = "海 <|im_end|> , sea"
    tokens = (await tiny_front.ask({"prompt": text, "add_special_tokens": False}, "/tokenize")).json
    reply = await tiny_front.ask({"model": "tiny", "tokens": tokens["tokens"]}, "/detokenize")
    assert reply.json == {"prompt": text}
    assert (await tiny_front.ask({"tokens": [2**40]}, "/detokenize")).status == 400


async def test_a_final_message_is_continued_with_its_trailing_space(tiny_front):
    body = {"messages": [*QUESTION, {"role": "assistant", "content": "Red, "}], "max_tokens": 1}
    body |= {"continue_final_message": True, "add_generation_prompt": False}
    reply = await tiny_front.ask(body | {"return_token_ids": True})
    assert real_tokenizer().decode(reply.json["prompt_token_ids"]).endswith("assistant\nRed, ")


async def test_logprobs_name_each_token_of_the_answer(tiny_front):
    options = {"model": "tiny", "max_tokens": 6, "temperature": 0}
    create = tiny_front.openai.chat.completions.create
    chat = options | {"messages": QUESTION, "logprobs": True, "top_logprobs": 3}
    [whole] = (await create(**chat)).choices
    entries = whole.logprobs.content
    text = bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace")
    assert text == whole.message.content
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].logprob == e.logprob for e in entries)
    choices = [chunk.choices[0] async for chunk in await create(**chat, stream=True)]
    assert [c.logprobs.content[0].token for c in choices[1:]] == [entry.token for entry in entries]

    ended = await create(**chat, logit_bias={"2": 100})
    assert [entry.token for entry in ended.choices[0].logprobs.content] == ["<|im_end|>"]
    [completion] = (
        await tiny_front.openai.completions.create(prompt="Hi", logprobs=0, **options)
    ).choices
    logprobs = completion.logprobs
    assert logprobs.top_logprobs == [
        {t: p} for t, p in zip(logprobs.tokens, logprobs.token_logprobs, strict=True)
    ]
    assert logprobs.text_offset[:2] == [0, len(logprobs.tokens[0])]


async def test_min_tokens_outlasts_the_end_token_and_stop_strings(tiny_front):
    word = real_tokenizer().encode(" sea")[0]
    body = {"messages": QUESTION, "min_tokens": 3, "temperature": 0}
    for more in ({"logit_bias": {"2": 100, word: 50}}, {"logit_bias": {word: 50}, "stop": " sea"}):
        assert (await tiny_front.ask(body | more)).json["choices"][0]["message"][
            "content"
        ] == " sea" * 3
    reply = await tiny_front.ask(
        {"messages": QUESTION, "logit_bias": {word: 50}, "stop_token_ids": [word]}
    )
    assert reply.json["choices"][0]["stop_reason"] == word


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", MESSAGES_PATH, RESPONSES, "/tokenize"])
async def test_a_prompt_of_4_mb_is_refused_before_it_is_tokenized(tiny_front, monkeypatch, path):
    text, tokenizer, sizes = "the sea " * 500_000, tiny_front.engine.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda t, *a, **o: sizes.append(len(t)) or encode(t))
    fields = {"/v1/completions": {"prompt": text}, RESPONSES: {"input": text}}
    reply = await tiny_front.ask(
        fields.get(path, {"messages": [{"role": "user", "content": text}]}), path
    )
    assert reply.status == 400 and "that the context holds" in reply.json["error"]["message"]
    assert sum(sizes) < (600_000 if path == "/tokenize" else 20_000)


async def test_a_long_prompt_of_few_tokens_is_served(tiny_front):
    reply = await tiny_front.ask({"prompt": "-" * 17_000, "max_tokens": 1}, "/v1/completions")
    assert reply.json["usage"]["prompt_tokens"] < 512


IMAGE = [{"role": "user", "content": [{"type": "image"}]}]
BAD_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}


@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        (CHAT, {"tool_choice": "required"}, "a tool that `tools` lacks"),
        (CHAT, {"tools": [{"function": {"name": 'a"b'}}]}, "`tools[0].function.name` is invalid"),
        (CHAT, {"messages": [*QUESTION, BAD_CALL]}, "call of `f` are not a JSON object"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs `json_schema`"),
        (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "be combined"),
        (CHAT, {"continue_final_message": True}, "needs `add_generation_prompt: false`"),
        (CHAT, {"logit_bias": {"99999": 1}}, "token ids below 49152"),
        (CHAT, {"logit_bias": {"-1": 1}}, "token ids below 49152"),
        (CHAT, {"top_logprobs": 2}, "needs `logprobs: true`"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "`top_logprobs` is invalid"),
        (MESSAGES_PATH, {"messages": IMAGE}, "holds `image`"),
        (MESSAGES_PATH, {"messages": []}, "`messages` is empty"),
        (MESSAGES_PATH, {"tools": [{"name": "s", "type": "web_search_1"}]}, "`web_search_1`"),
        (MESSAGES_PATH, {"n": 2}, "`n` is not supported"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "stores no responses"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "holds `item_reference`"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "holds `web_search`"),
        (RESPONSES, {"background": True}, "`background` is not supported"),
        (RESPONSES, {"max_output_tokens": 0}, "`max_output_tokens` is invalid"),
    ],
)
async def test_what_cannot_be_honoured_gets_a_clear_400(tiny_front, path, change, words):
    body = {"input": "Hi"} if path == RESPONSES else {"messages": QUESTION}
    reply = await tiny_front.ask(body | change, path)
    assert reply.status == 400 and words in reply.json["error"]["message"]
