"""The `engine` and `demo` commands. They import torch only when they run."""

import gc
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from backends.address import Address
from backends.engine.engine import Engine, EngineError
from backends.engine.settings import Device, Dtype, EngineSettings, KvSettings
from backends.simulated.profile import Profile
from backends.simulated.real_time import simulated_engine
from proxy.server.logs import start_logging
from tokenlane.commands.options import positive, read_profile
from tokenlane.commands.terminal import fail, reporting

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Port = Annotated[int, Option(min=0, max=65535, help="Port to listen on.")]


def engine(
    model: Annotated[str | None, typer.Argument(help="A Hugging Face name or a folder.")] = None,
    host: Annotated[str, Option(help="Address to listen on.")] = "127.0.0.1",
    port: Port = 8000,
    served_name: Annotated[
        str | None, Option(help="The model's name for clients.", show_default="MODEL")
    ] = None,
    device: Annotated[Device, Option(help="auto takes a GPU if there is one.")] = "auto",
    dtype: Annotated[Dtype, Option(help="auto is float32 on a CPU, else 16 bits.")] = "auto",
    threads: Annotated[int | None, Option(min=1, help="CPU threads.", show_default="all")] = None,
    max_model_len: Annotated[
        int | None,
        Option(min=2, help="Most tokens of a prompt and its answer.", show_default="the model's"),
    ] = None,
    token_budget: Annotated[
        int | None,
        Option(min=1, help="Most tokens in one step.", show_default="256; 4096 on a GPU"),
    ] = None,
    max_running: Annotated[
        int, Option(min=1, help="Most sequences in one step.")
    ] = EngineSettings.max_running,
    block_tokens: Annotated[
        int | None,
        Option(min=1, help="Tokens in a block of the KV cache.", show_default="16; 64 on a GPU"),
    ] = None,
    cache_mb: Annotated[
        int | None, Option(min=1, help="Size of the KV cache.", show_default="1024 on a CPU")
    ] = None,
    gpu_memory_share: Annotated[
        float, Option(min=0, max=1, help="Share of the GPU's free memory for the KV cache.")
    ] = EngineSettings.gpu_memory_share,
    speculative_tokens: Annotated[
        int, Option(min=0, max=16, help="Most tokens to guess in a step, by prompt lookup.")
    ] = 0,
    kv_events: Annotated[
        bool, Option("--kv-events", help="Publish the prefix cache's changes, as vLLM does.")
    ] = False,
    kv_events_port: Annotated[
        int, Option(min=0, max=65535, help="Port for KV events.", show_default="any free one")
    ] = 0,
    kv_replay_port: Annotated[
        int,
        Option(min=0, max=65535, help="Port for replaying KV events.", show_default="any free one"),
    ] = 0,
    kv_peer: Annotated[
        list[str] | None,
        Option(metavar="URL", help="A prefill engine to pull KV blocks from. Repeat for more."),
    ] = None,
    kv_lease_s: Annotated[
        float, Option(callback=positive, help="How long a prefill's blocks wait for a decoder.")
    ] = KvSettings.lease_s,
    simulate: Annotated[
        bool, Option("--simulate", help="Load no model, and take the time that a GPU would.")
    ] = False,
    profile: Annotated[
        Path | None, Option(metavar="FILE", help="The simulated server's speed and size.")
    ] = None,
) -> None:
    """Serve a model with the bundled engine."""
    from backends.engine.api import server  # it imports ZMQ, which other commands do not need

    start_logging()
    if (kv_events_port or kv_replay_port) and not kv_events:
        fail("--kv-events-port and --kv-replay-port need --kv-events")
    with reporting(ValueError, "--kv-peer"):
        peers = tuple(Address.parse(url) for url in kv_peer or ())
    kv = KvSettings(kv_events, kv_events_port, kv_replay_port, peers, kv_lease_s)
    if simulate:
        sizes = max_running, block_tokens or 16, gpu_memory_share
        defaults = EngineSettings.max_running, 16, EngineSettings.gpu_memory_share
        if token_budget or cache_mb or max_model_len or sizes != defaults:
            fail("a simulated server takes its sizes from --profile")
        if threads or device != "auto" or dtype != "auto":
            fail("a simulated server runs no model, so it takes no --device, --dtype or --threads")
        if speculative_tokens:
            fail("a simulated server runs no model, so it takes no --speculative-tokens")
        timing = read_profile(profile) if profile else Profile()
        simulated = simulated_engine(timing, served_name or model or "simulated")
        with reporting(EngineError):
            server.serve(simulated, host, port, kv)
        return
    if model is None or profile:
        fail("name a MODEL, or pass --simulate; --profile goes only with --simulate")
    _require_engine_extra()
    settings = EngineSettings(
        model=model,
        served_name=served_name,
        device=device,
        dtype=dtype,
        threads=threads,
        max_model_len=max_model_len,
        token_budget=token_budget,
        max_running=max_running,
        block_tokens=block_tokens,
        cache_mb=cache_mb,
        gpu_memory_share=gpu_memory_share,
        speculative_tokens=speculative_tokens,
    )
    with reporting(EngineError, model):
        server.serve(_load(settings), host, port, kv)


def _load(settings: EngineSettings) -> Engine:
    # The imports make many lasting objects. Scanning them for garbage would take a sixth of the
    # start, and would later stall a step now and then.
    gc.disable()
    try:
        from backends.engine.model.loading import load_engine

        return load_engine(settings)
    finally:
        gc.freeze()
        gc.enable()


def demo(
    model: Annotated[str, Option(help="A Hugging Face name or a folder.")] = DEMO_MODEL,
    port: Port = 8080,
    disaggregated: Annotated[
        bool, Option("--disaggregated", help="Prefill on one engine and decode on the other.")
    ] = False,
) -> None:
    """Start two engines behind the proxy, chat with them, and keep serving."""
    _require_engine_extra()
    from tokenlane.demo import DemoError, run_demo

    with reporting(DemoError):
        run_demo(model, port, disaggregated)


def _require_engine_extra() -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        fail(
            "this needs the `engine` extra, which brings torch and transformers. "
            "Install again from the same source, with one of:\n"
            "  pip install '.[engine]'                    # in a clone\n"
            "  pip install 'FILE.whl[engine]'             # from a wheel\n"
            "  pip install 'tokenlane[engine] @ git+URL'  # from git"
        )
