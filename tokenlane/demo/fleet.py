"""Starts the demo's processes, and ends them all however the demo ends."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import NamedTuple

import aiohttp
import huggingface_hub
import torch
import uvloop
from rich.console import Console

from tokenlane.demo.chats import show_chats

_NUM_ENGINES = 2
# A GPU's default blocks are about as long as the demo's chats, so little would show as cached.
_ENGINE_FLAGS = ("--port=0", "--block-tokens=16")
_POLL_S = 0.1
_EXIT_WAIT_S = 5

_CONFIG = """\
# Save a change, and it applies within two seconds. `tokenlane policies` lists the choices.
backends:
{backends}
# Targets that a small model can meet on a CPU.
classes:
  - {{name: chat, max_prompt_tokens: 512, ttft_ms: 3000, tpot_ms: 400}}
  - {{name: long_prompt, ttft_ms: 3000, ttft_ms_per_1k_tokens: 10000, tpot_ms: 400}}
routing: {{policy: slo}}
"""
_ALWAYS_SPLIT = """\
# `auto` splits a request only when that pays, which it seldom does for prompts as short as these.
disaggregation: {mode: always}
"""


class DemoError(Exception):
    pass


class _Child(NamedTuple):
    process: asyncio.subprocess.Process
    log: Path

    async def logged(self, pattern: str) -> str:
        """Waits until its log has a match."""
        while not (found := re.search(pattern, self.log.read_text())):
            if self.process.returncode is not None:
                raise self.exit_error()
            await asyncio.sleep(_POLL_S)
        return found[0]

    async def url(self) -> str:
        return await self.logged(r"(?<=listening on )http://\S+(?= )")

    def exit_error(self) -> DemoError:
        last_lines = "\n".join(self.log.read_text().splitlines()[-10:])
        return DemoError(f"{self.log.stem} has stopped. Its log ends:\n{last_lines}")


def run_demo(model: str, port: int, is_split: bool) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    folder = model if Path(model).is_dir() else _download(model, console)
    with (
        tempfile.TemporaryDirectory(prefix="tokenlane-demo-") as workspace,
        contextlib.suppress(asyncio.CancelledError),
    ):
        uvloop.run(_run(model, folder, port, is_split, Path(workspace), console))


def _download(model: str, console: Console) -> str:
    console.print(f"Fetching {model}, unless it is cached.")
    try:
        files = ["*.json", "*.jinja", "*.model", "*.txt", "model*.safetensors"]
        return str(huggingface_hub.snapshot_download(model, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise DemoError(f"{model} cannot be fetched: {str(error).splitlines()[0]}") from None


async def _run(
    model: str, folder: str, port: int, is_split: bool, workspace: Path, console: Console
) -> None:
    this_task = asyncio.current_task()
    assert this_task
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(stop, this_task.cancel)
    async with contextlib.AsyncExitStack() as stack:
        console.print(f"Starting {_NUM_ENGINES} engines and the proxy. Logs are in {workspace}.")
        engines: list[_Child] = []
        for number in range(_NUM_ENGINES):
            flags, environment = _share_of_machine(number)
            if is_split:
                flags += [f"--kv-peer={await prefiller.url()}" for prefiller in engines]
            command = ["engine", folder, f"--served-name={model}", *_ENGINE_FLAGS, *flags]
            child = _child(workspace / f"engine-{number}.log", command, environment)
            engines.append(await stack.enter_async_context(child))
        config = workspace / "config.yaml"
        config.write_text(await _config_text(engines, is_split))
        command = ["serve", f"--config={config}", f"--port={port}"]
        proxy = await stack.enter_async_context(_child(workspace / "proxy.log", command, {}))
        url = await proxy.url()
        for engine in engines:
            await proxy.logged(f"{engine.log.stem} is up")
        try:
            await show_chats(url, model, is_split, console)
        except aiohttp.ClientError as error:
            raise DemoError(f"a chat failed: {error}") from None
        _print_next_steps(url, model, config, console)
        await _until_one_stops([*engines, proxy])


async def _config_text(engines: list[_Child], is_split: bool) -> str:
    roles = ("prefill", "decode") if is_split else ("both", "both")
    lines = [
        f"  - {{name: {engine.log.stem}, url: '{await engine.url()}', role: {role}}}"
        for engine, role in zip(engines, roles, strict=True)
    ]
    return _CONFIG.format(backends="\n".join(lines)) + (_ALWAYS_SPLIT if is_split else "")


def _share_of_machine(number: int) -> tuple[list[str], dict[str, str]]:
    """The flags and environment that give one engine its share of the machine."""
    num_gpus = torch.cuda.device_count()
    if num_gpus > 1:
        visible = os.getenv("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        return [], {"CUDA_VISIBLE_DEVICES": visible[number]}
    if num_gpus == 1:
        return ["--gpu-memory-share=0.35"], {}
    return [f"--threads={max(1, torch.get_num_threads() // _NUM_ENGINES)}"], {}


@contextlib.asynccontextmanager
async def _child(
    log: Path, arguments: list[str], environment: Mapping[str, str]
) -> AsyncIterator[_Child]:
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tokenlane", *arguments),
            stdout=output,
            stderr=output,
            env={**os.environ, **environment},
        )
    try:
        yield _Child(process, log)
    finally:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), _EXIT_WAIT_S)
            finally:
                process.kill()
        await process.wait()


async def _until_one_stops(children: list[_Child]) -> None:
    exits = {asyncio.ensure_future(child.process.wait()): child for child in children}
    done, _ = await asyncio.wait(exits, return_when=asyncio.FIRST_COMPLETED)
    raise exits[done.pop()].exit_error()


def _print_next_steps(url: str, model: str, config: Path, console: Console) -> None:
    body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    console.print(f"\nServing at {url}/v1 until Ctrl-C. Try:\n")
    console.print(
        f"  curl -i {url}/v1/chat/completions -H 'content-type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}\n"
    )
    console.print(f"Each request's waterfall and gaps are at {url}/ui")
    console.print(f"To swap a policy while it serves, edit {config}")
