"""Policies from outside the package."""

import asyncio
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from proxy.config.reader import ConfigError
from proxy.config.setup import Source
from tests.support.scripted_server import gated, words
from tests.support.waiting import eventually
from tests.support.wire import chat
from tokenlane.cli import app

CONFIGS = Path(__file__).parents[3] / "configs"

PLUGINS = """
from __future__ import annotations
from tokenlane import AdmissionPolicy, QueuePolicy, Refusal, RoutingPolicy

class Named(RoutingPolicy):
    name: str

    def choose(self, request, backends, context):
        return next(backend for backend in backends if backend.name == self.name)

class EveryOther(AdmissionPolicy):
    def __post_init__(self):
        self.seen = 0

    def admit(self, request, backends, context):
        self.seen += 1
        return backends if self.seen % 2 else Refusal("not_now", "Later.", retry_after_s=2.5)

class Raises(RoutingPolicy):
    def choose(self, request, backends, context):
        return 1 / 0

class Meddles(RoutingPolicy):
    def choose(self, request, backends, context):
        backends[0].num_in_flight = 99

class Invents(RoutingPolicy):
    def choose(self, request, backends, context):
        return "a"

class Forgets(AdmissionPolicy):
    def admit(self, request, backends, context):
        pass

class Wordy(QueuePolicy):
    def rank(self, request):
        return "first"

class Empty(RoutingPolicy):
    pass
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A distribution on the path, as pip would leave it."""
    (tmp_path / "lane_plugins.py").write_text(PLUGINS)
    info = tmp_path / "lane_plugins-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: lane-plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tokenlane.policies]\nby_name = lane_plugins:Named\n")
    monkeypatch.syspath_prepend(tmp_path)


pytestmark = pytest.mark.usefixtures("installed")


@pytest.mark.parametrize("name", ["by_name", "lane_plugins:Named", "./lane_plugins.py:Named"])
async def test_a_plugin_can_be_named_in_each_way(lab, name):
    servers = await lab.servers(words(), words())
    proxy = await lab.proxy(servers, routing={"policy": name, "name": "b"})
    assert {(await proxy.ask()).backend for _ in range(4)} == {"b"}


async def test_an_admission_plugin_can_keep_state_and_refuse(lab):
    proxy = await lab.proxy([await lab.server()], admission=[{"policy": "lane_plugins:EveryOther"}])
    served, refused = await proxy.ask(), await proxy.ask()
    assert served.is_ok
    assert (refused.status, refused.code, refused.headers["retry-after"]) == (429, "not_now", "3")


@pytest.mark.parametrize(
    "section",
    [
        {"routing": {"policy": "lane_plugins:Raises"}},
        {"routing": {"policy": "lane_plugins:Meddles"}},
        {"routing": {"policy": "lane_plugins:Invents"}},
        {"admission": [{"policy": "lane_plugins:Forgets"}]},
        {"queue": {"policy": "lane_plugins:Wordy"}},
    ],
)
async def test_a_faulty_plugin_costs_no_request_and_one_log_line(lab, section):
    lab.expected_tracebacks = 1
    server = await lab.server(gated(gate := asyncio.Event()))
    is_queue = "queue" in section  # which is asked only about those that wait, behind the first
    limit = {"admission": [{"policy": "concurrency", "limit": 1}]} if is_queue else {}
    proxy = await lab.proxy([server], **section, **limit)
    asking = [proxy.start() for _ in range(5 + is_queue)]
    await proxy.queue_holds(5 * is_queue)
    gate.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*asking))
    assert await proxy.metric("policy_errors_total") == 5


@pytest.mark.parametrize(
    ("routing", "message"),
    [
        ("{policy: by_name}", "routing: missing the key `name`"),
        ("{policy: by_nam}", "did you mean `by_name`"),
        ("{policy: 'lane_plugins:Nmed'}", "did you mean `Named`"),
        ("{policy: 'lane_plugins:Wordy'}", "not a subclass of tokenlane.RoutingPolicy"),
        ("{policy: 'lane_plugins:Empty'}", "does not define choose"),
        ("{policy: 'absent:Named'}", "No module named 'absent'"),
        ("{policy: './absent.py:Named'}", "No such file"),
        ("{policy: './broken.py:Named'}", r"NameError.*\(broken.py, line 2\)"),
    ],
)
def test_a_plugin_that_cannot_load_is_a_config_error(tmp_path, routing, message):
    (tmp_path / "broken.py").write_text("import math\nmaths.pi\n")
    with pytest.raises(ConfigError, match=message):
        Source(tmp_path / "c.yaml").load(f"routing: {routing}".encode(), needs_backends=False)


async def test_the_worked_example_spills_over_only_when_full(lab):
    gate, example = asyncio.Event(), yaml.safe_load((CONFIGS / "plugin.yaml").read_text())
    owned, rented = await lab.servers(gated(gate), words())
    routing = {"policy": str(CONFIGS / example["routing"]["policy"]), "max_load": 2}
    labels = {"labels": example["backends"][1]["labels"]}
    proxy = await lab.proxy([owned, (rented, labels)], routing=routing)
    held = [proxy.start(chat(str(number))) for number in range(2)]
    await eventually(lambda: owned.num_active == 2)
    assert (await proxy.ask()).backend == "b"
    gate.set()
    await asyncio.gather(*held)
    assert (await proxy.ask()).backend == "a"


def test_an_installed_plugin_is_listed_with_its_options():
    listing = CliRunner().invoke(app, ["policies"]).output
    assert "by_name" in listing and "name: (required)" in listing
    assert "slo (default)" in listing and "max_usage: 0.9" in listing
