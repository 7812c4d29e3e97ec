import dataclasses
import os

import pytest
import torch

from backends.engine.blocks import BlockManager
from backends.engine.scheduler import BatchScheduler
from backends.engine.settings import EngineSettings
from tests.backends.engine.serving import serve

if not torch.cuda.is_available():  # Triton reads this when it is imported
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def tiny_engine(tmp_path_factory):
    """A model with random weights and the real tokenizer."""
    from backends.engine.model.loading import load_engine
    from tests.support.models import save_tiny

    folder = save_tiny(tmp_path_factory.mktemp("tiny"))
    return load_engine(EngineSettings(folder, served_name="tiny", device="cpu", cache_mb=2))


@pytest.fixture
async def tiny_front(lab, tiny_engine):
    """That model's server with an empty cache, and both SDKs pointed at it."""
    import anthropic  # here, so that the GPU's tests run without the SDKs
    import openai

    engine = dataclasses.replace(
        tiny_engine, scheduler=BatchScheduler(BlockManager(256, 16), 256, 32)
    )
    front = await serve(lab, engine)
    enter, options = lab.stack.enter_async_context, {"api_key": "x", "max_retries": 0}
    front.openai = await enter(openai.AsyncOpenAI(base_url=front.url + "/v1", **options))
    front.anthropic = await enter(anthropic.AsyncAnthropic(base_url=front.url, **options))
    yield front
    assert engine.scheduler.blocks.num_free == 256
