"""Runs each recipe of the manual as written, with free ports in place of the fixed ones."""

import asyncio
import re
import shlex
import shutil
from pathlib import Path
from string import Template

import pytest

from tests.support.commands import run_apart
from tests.support.ports import free_ports
from tests.support.waiting import eventually, program

ROOT = Path(__file__).parents[1]
RECIPES = dict(
    re.findall(r"\n## (.*?)\n.*?```sh\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)
)
KEYS = {"PRODUCT_KEY": "p", "BATCH_KEY": "b", "ADMIN_KEY": "a"}


async def prepare(lab, script):
    """Starts the engines that the script needs, and gives it its own copy of the configs."""
    shutil.copytree(ROOT / "configs", lab.folder / "configs")
    if "tokenlane serve" not in script:
        return script
    models = ["llama-v1", "llama-v2" if "llama-v2" in script else "llama-v1"]
    flags = "--simulate", "--kv-events", "--served-name"
    engines = await asyncio.gather(*(lab.started("engine", *flags, model) for model in models))

    def on_free_ports(text):
        return re.sub(r":800([01])", lambda found: f":{engines[int(found[1])].port}", text)

    for path in (lab.folder / "configs/recipes").iterdir():
        path.write_text(on_free_ports(path.read_text()).replace("${HOME}", str(lab.folder)))
    return on_free_ports(script)


@pytest.mark.parametrize("title", RECIPES)
async def test_a_recipe_runs(lab, monkeypatch, title):
    script = await prepare(lab, RECIPES[title])
    monkeypatch.chdir(lab.folder)
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    [port], proxies = free_ports(1), []
    script = Template(script).substitute(KEYS).replace(":8080", f":{port}")
    for line in script.replace("\\\n", "").splitlines():
        name, command, *arguments = shlex.split(line, comments=True)
        if name == "curl":
            curl = await asyncio.create_subprocess_exec(program(name), command, *arguments)
            assert await curl.wait() == 0
            continue
        if command == "serve":
            proxies.append(await lab.started("serve", *arguments[:-1], "--port", str(port)))
            if "/workers" in script:
                continue
        if proxies:
            await eventually(lambda: proxies[-1].log.read_text().count(" is up") == 2)
        if command == "serve":
            continue
        status, output = await run_apart(command, *arguments)
        assert status == 0, output
        if command in ("bench", "batch"):
            assert await proxies[-1].metric("requests_total", outcome="ok")
            assert not await proxies[-1].metric("requests_total", outcome="client_error")
    for replaced in proxies[:-1]:
        assert await asyncio.wait_for(replaced.process.wait(), 30) == 0
