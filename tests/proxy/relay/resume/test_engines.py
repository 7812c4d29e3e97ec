"""Answers of the bundled engine that are cut off, read through the real SDKs."""

import asyncio
import dataclasses

import pytest

from backends.engine.blocks import BlockManager
from backends.engine.scheduler import BatchScheduler
from backends.engine.settings import EngineSettings
from tests.backends.engine.serving import serve
from tests.support.cutter import Cutter
from tests.support.sdk_answers import Sdks

FUNCTION = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model with random weights, which can reason and whose template trims whitespace."""
    from transformers import AutoTokenizer

    from backends.engine.model.loading import load_engine
    from tests.support.models import save_tiny
    from tokenlane.commands.engine import DEMO_MODEL

    tokenizer = AutoTokenizer.from_pretrained(DEMO_MODEL, chat_template=TEMPLATE)
    tokenizer.add_tokens(["<think>", "</think>"])
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, tokenizer=tokenizer, vocab_size=len(tokenizer))
    return load_engine(EngineSettings(str(folder), served_name="tiny", device="cpu", cache_mb=2))


def tell(engine, story):
    """Makes the engine go on with this text, in which a | forces a new token."""
    opening = list(engine.tokenizer.encode("assistant\n", add_special_tokens=False))
    parts = [engine.tokenizer.encode(each, add_special_tokens=False) for each in story.split("|")]
    tokens = [*opening, *(token for part in parts for token in part), 2]

    def next_token(so_far):
        return next(tokens[n] for n in range(len(tokens))[::-1] if so_far[-n:] == tokens[:n])

    async def run_step(chunks):
        await asyncio.sleep(0)
        return [[next_token(list(each.sequence.tokens))] for each in chunks if each.yields_token]

    engine.run_step = run_step


async def two_engines(lab, model, story=None):
    """The SDKs, with the list of cuts to make and the proxy beside them."""
    cuts, cutters = [], []
    for _ in range(2):
        engine = dataclasses.replace(
            model, scheduler=BatchScheduler(BlockManager(256, 16), 256, 32)
        )
        if story:
            tell(engine, story)
        cutters.append(await lab.start(Cutter((await serve(lab, engine)).url, cuts)))
    proxy = await lab.proxy(cutters, resume={"enabled": True})
    sdks = Sdks(proxy.url, "tiny")
    lab.stack.push_async_callback(sdks.close)
    return sdks, cuts, proxy


async def check_every_cut(ask, cuts, num_events, step=1):
    whole = await ask()
    for count in range(1, num_events, step):
        cuts[:] = [count]
        assert await ask() == whole, f"cut after {count} events"
        assert not cuts
    return whole


@pytest.mark.parametrize("api", ["chat", "completion"])
async def test_a_greedy_answer_is_the_same_wherever_it_breaks(lab, model, api):
    sdks, cuts, _ = await two_engines(lab, model)
    whole = await check_every_cut(lambda: getattr(sdks, api)("Hello", 8), cuts, 11)
    assert (whole.finish, whole.usage[1]) == ("length", 8)
    cuts[:] = [3, 2]
    assert await getattr(sdks, api)("Hello", 8) == whole


@pytest.mark.parametrize(
    ("api", "max_tokens"), [("chat", 50), ("messages", 50), ("messages", 5), ("responses", 5)]
)
async def test_whitespace_and_characters_of_several_tokens_survive(lab, model, api, max_tokens):
    story = "O|ne two\n\nthree 🙂 x"
    sdks, cuts, _ = await two_engines(lab, model, story)
    whole = await check_every_cut(lambda: getattr(sdks, api)("Hi", max_tokens), cuts, 14)
    assert whole.text == ("One two\n\nthree 🙂 x" if max_tokens == 50 else "One two\n\n")


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
async def test_reasoning_text_and_a_tool_call_arrive_once(lab, model, api):
    story = f"<think>\nIt may rain.\n</think>\n\nLet me see.\n{CALL}"
    sdks, cuts, _ = await two_engines(lab, model, story)
    whole = await check_every_cut(
        lambda: getattr(sdks, api)("Hi", 99, function=FUNCTION), cuts, 28, 2
    )
    assert whole[:3] == ("It may rain.", "Let me see.", [("weather", {"city": "Oslo"})])


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize(
    ("stop", "text"), [("een, bl", "red, gr"), ("een, x", "red, green, blue.")]
)
async def test_a_stop_string_across_the_break_is_found(lab, model, api, stop, text):
    sdks, cuts, _ = await two_engines(lab, model, "red, green, blue.")
    ask = lambda: getattr(sdks, api)("Hi", 50, stop=[stop])  # noqa: E731
    # A Messages stream has no token ids, so the rest of a token that it sent in part is unknown.
    whole = await check_every_cut(ask, cuts, 9 if api == "chat" else 5)
    assert whole.text == text
