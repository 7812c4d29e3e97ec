"""The files of Tokenlane 0.1.0 work unchanged. They are in fixtures/release_0_1."""

from pathlib import Path

import pytest
import yaml

from tests.support.commands import run
from tests.support.kubernetes import only, render_chart
from tokenlane.lab.record_files import RecordReader

RELEASE = Path(__file__).parent / "fixtures" / "release_0_1"
CONFIGS = [*sorted(RELEASE.glob("*.yaml")), RELEASE / "compose/tokenlane.yaml"]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: str(path.relative_to(RELEASE)))
def test_its_configs_pass_the_check(config, monkeypatch):
    monkeypatch.setenv("TOKENLANE_ADMIN_KEY", "key")
    assert "is valid" in run("check", config).stdout


def test_its_plugin_routes_on_its_profiles(tmp_path):
    profiles = [f"--profile={path}" for path in RELEASE.glob("profiles/*.yaml")]
    flags = "--workload=long_answers", "--requests=40", "--rate=1000", "--scale=0.05"
    out = tmp_path / "run.jsonl"
    run("simulate", "--config", RELEASE / "plugin.yaml", *profiles, *flags, "--records", out)
    backends = [record.attempts[0].legs[0].backend for record in RecordReader([out])]
    assert backends == ["backend-0"] * 32 + ["backend-1"] * 8


def test_its_helm_values_give_a_config_that_passes_the_check(tmp_path):
    chart = render_chart(**yaml.safe_load((RELEASE / "helm/values.yaml").read_text()))
    (config := tmp_path / "c.yaml").write_text(only("ConfigMap", chart)["data"]["tokenlane.yaml"])
    assert "is valid" in run("check", config).stdout


def test_its_simulated_records_replay_on_their_profile_and_compare_with_new_ones(tmp_path):
    old, new = RELEASE / "simulated.jsonl", tmp_path / "new.jsonl"
    output = run("simulate", "--workload", old, "--records", new).stdout
    assert "on 2 servers" in output and "12 ms a step" in output
    lengths = [
        [(record.prompt_tokens, record.output_tokens) for record in RecordReader([path])]
        for path in (old, new)
    ]
    assert lengths[0] == lengths[1]
    assert run("compare", old, new).exit_code == 0
