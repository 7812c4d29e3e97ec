"""Streams of two real vLLM servers that are cut off. See test_vllm.py for how to start them."""

from random import Random

import pytest

from tests.real.test_vllm import URLS, model, pytestmark  # noqa: F401
from tests.support.cutter import Cutter
from tests.support.sdk_answers import Sdks

QUESTION = "List three fruits, and say why each is good. The first is"
FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {}}}


@pytest.mark.parametrize(
    ("api", "options", "num_cuts"),
    [
        ("chat", {}, 5),
        ("completion", {}, 2),
        ("messages", {}, 5),
        ("responses", {}, 3),
        ("chat", {"stop": ["never said"]}, 2),
        ("chat", {"stop": ["eat source", "and the"]}, 3),
        ("chat", {"function": FUNCTION}, 2),
        ("messages", {"function": FUNCTION}, 2),
        ("responses", {"function": FUNCTION}, 2),
    ],
)
async def test_a_greedy_answer_equals_the_unbroken_one(lab, model, api, options, num_cuts):  # noqa: F811
    """With tools, it needs --enable-auto-tool-choice and a --tool-call-parser."""
    cuts = []
    cutters = [await lab.start(Cutter(url, cuts)) for url in URLS]
    sdks = Sdks((await lab.proxy(cutters, resume={"enabled": True})).url, model)
    lab.stack.push_async_callback(sdks.close)
    whole = await getattr(sdks, api)(QUESTION, 24, **options)
    for count in Random(0).sample(range(5, whole.usage[1]), num_cuts):
        cuts[:] = [count]
        assert await getattr(sdks, api)(QUESTION, 24, **options) == whole, count
        assert not cuts
    print(api, options, whole)
