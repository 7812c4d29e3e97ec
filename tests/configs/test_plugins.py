"""The example plugins, tested as their authors would."""

import ast
import sys
from pathlib import Path

import pytest

from configs.plugins.daily_budget import DAY_S, DailyBudget
from configs.plugins.fair_by_user import FairByUser
from configs.plugins.same_zone import SameZone
from configs.plugins.service_tier import ByServiceTier
from proxy.config.setup import Source
from tokenlane import Concurrency, RequestClass
from tokenlane.testing import Harness

CONFIGS = Path(__file__).parents[2] / "configs"
EXAMPLES = sorted((CONFIGS / "plugins").glob("*.py"))


def test_a_light_user_does_not_wait_behind_a_flood():
    proxy = Harness(FairByUser(), Concurrency(limit=1))
    flood = [proxy.send(body={"user": "heavy"}) for _ in range(5)]
    light = proxy.send(body={"user": "light"})
    flood[0].finish()
    assert light.backend and all(each.is_waiting for each in flood[1:])


def test_the_body_chooses_the_class():
    classes = [RequestClass("standard"), RequestClass("flex", priority=-1)]
    proxy = Harness(ByServiceTier(), classes=classes)
    bodies = [{"service_tier": "flex"}, {"service_tier": ["unknown"]}, {}]
    assert [proxy.send(body=body).class_name for body in bodies] == ["flex", "standard", "standard"]


def test_slo_chooses_within_the_zone():
    zones = {"a": {"zone": "east"}, "b": {"zone": "west"}, "c": {"zone": "west"}}
    proxy = Harness(SameZone(), backends=zones)
    sent = [proxy.send(headers={"X-Zone": "west"}) for _ in range(6)]
    assert {each.backend for each in sent} == {"b", "c"}
    assert proxy.send(headers={"x-zone": "north"}).backend == "a"


def test_a_daily_budget_survives_a_reload_and_ends_with_the_day():
    proxy = Harness(DailyBudget(tokens=1000))
    proxy.send(tenant="one", prompt_tokens=900).finish(output_tokens=200)
    proxy.reload(DailyBudget(tokens=1100))
    assert proxy.send(tenant="one").error == "budget_used_up"
    assert proxy.send(tenant="two").backend
    proxy.advance(DAY_S)
    assert proxy.send(tenant="one").backend


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_fits_a_screen_imports_only_tokenlane_and_loads_as_it_says(path):
    tree = ast.parse(text := path.read_text())
    imported = {node.module.split(".")[0] for node in tree.body if isinstance(node, ast.ImportFrom)}
    assert imported - sys.stdlib_module_names == {"tokenlane"} and len(text.splitlines()) <= 40
    config = ast.get_docstring(tree).partition("\n\n")[2] or (CONFIGS / "plugin.yaml").read_text()
    rules = Source(CONFIGS / "any.yaml").load(config.encode(), needs_backends=False).rules
    assert any(path.name in named.name for named in rules.policies)
