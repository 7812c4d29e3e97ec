"""The commands, and the serving process from start to exit."""

import asyncio
import re
import signal
from pathlib import Path

import pytest

from proxy.config.schema import Config
from tests.support.collector import Collector
from tests.support.commands import run
from tests.support.lab import config_text
from tests.support.scripted_server import gated, silence
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD
from tokenlane.cli import app

CONFIGS = Path(__file__).parents[2] / "configs"


def example_configs():
    """Each file of the proxy's, and each block of the docs that starts with one of its keys."""
    root = CONFIGS.parent
    for path in [*CONFIGS.glob("*.yaml"), *root.glob("benchmarks/*.yaml")]:
        if path.name not in ("alerts.yaml", "compose.yaml"):
            yield pytest.param(path, id=path.name)
    for page in sorted([root / "README.md", *root.glob("docs/*.md")]):
        for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)):
            if block.partition(":")[0] in Config.__struct_fields__:
                yield pytest.param(block, id=f"{page.name}-{number}")


@pytest.mark.parametrize("example", list(example_configs()))
def test_every_example_config_passes_check(example, tmp_path, monkeypatch):
    if isinstance(text := example, str):
        manual = (CONFIGS.parent / "docs/plugins.md").read_text()
        (tmp_path / "edge.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
        (example := tmp_path / "example.yaml").write_text(text)
    for name in re.findall(r"\$\{(\w+)}", example.read_text()):
        monkeypatch.setenv(name, name.lower())
    result = run("check", example)
    assert result.exit_code == 0 and "is valid" in result.output, result.output


def test_check_and_serve_refuse_a_bad_file_in_the_same_words(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text("queue: {polcy: fifo}\nbackends: [{url: 'http://127.0.0.1:1'}]")
    checked, served = run("check", path), run("serve", "--config", path)
    assert (checked.exit_code, served.exit_code) == (1, 1)
    message = f"error: {path}: queue: unknown key `polcy`; did you mean `policy`?\n"
    assert checked.output == served.output == message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve"], "pass --backend URL"),
        (["serve", "--backend", "localhost:8000"], "must start with http://"),
        (["check", "absent.yaml"], "absent.yaml: cannot be read: No such file"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(arguments, message):
    result = run(*arguments)
    assert result.exit_code == 1 and message in result.output


async def test_a_port_in_use_is_named(lab):
    server = await lab.server()
    with pytest.raises(AssertionError, match=r"(?i)error: listen: .*address already in use"):
        await lab.command("--backend", server.url, "--port", str(server.port))


async def test_sigterm_refuses_new_work_and_lets_the_rest_finish(lab, monkeypatch):
    gate, collector = asyncio.Event(), await lab.start(Collector())
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    config, limit = lab.folder / "c.yaml", [{"policy": "concurrency", "limit": 1}]
    config.write_text(config_text([await lab.server(gated(gate))], admission=limit))
    proxy = await lab.command("--config", str(config))
    asking = [proxy.start(), proxy.start()]
    await proxy.metric_reaches("waiting", 1)

    proxy.process.send_signal(signal.SIGTERM)
    await eventually(lambda: "draining 2 requests" in proxy.log.read_text())
    assert ((await proxy.get("/ready")).status, (await proxy.get("/health")).status) == (503, 200)
    assert (await proxy.ask()).code == "shutting_down"
    gate.set()
    assert {reply.body for reply in await asyncio.gather(*asking)} == {ROLE + WORD * 2 + STOP}
    assert await proxy.process.wait() == 0
    assert len(collector.traces) == 3 and "Traceback" not in proxy.log.read_text()


@pytest.mark.parametrize("drain_s", [0.1, 600])
async def test_the_drains_limit_or_a_second_signal_ends_streams_with_an_error(lab, drain_s):
    server, config = await lab.server(gated(asyncio.Event())), lab.folder / "c.yaml"
    config.write_text(config_text([server], timeouts={"drain_s": drain_s}))
    proxy = await lab.command("--config", str(config))
    asking = proxy.start()
    await eventually(lambda: server.num_active)
    await proxy.metric_reaches("backend_pending_prefill_tokens", 0)
    proxy.process.send_signal(signal.SIGTERM)
    if drain_s == 600:
        await eventually(lambda: "draining" in proxy.log.read_text())
        proxy.process.send_signal(signal.SIGINT)
    reply = await asking
    assert (reply.status, reply.is_whole) == (200, False)
    assert await proxy.process.wait() == 0
    assert "ending 1 unfinished" in proxy.log.read_text()
    assert reply.code == "shutting_down"


async def test_a_collector_that_hangs_does_not_hold_up_the_exit(lab, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", (await lab.server(silence)).url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600000")
    proxy = await lab.command("--backend", (await lab.server()).url)
    assert (await proxy.ask()).is_ok
    proxy.process.send_signal(signal.SIGTERM)
    await eventually(lambda: proxy.process.returncode == 0)


@pytest.mark.parametrize(
    "command", [[], *([each.callback.__name__] for each in app.registered_commands)]
)
def test_help_shows_no_python_type(command):
    output = run(*command, "--help").output
    assert "--help" in output and not re.search(r"<[a-zA-Z]+[] >[]", output)
