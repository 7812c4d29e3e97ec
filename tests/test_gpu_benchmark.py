"""The CPU form of the GPU benchmark. Its figures are speeds, so only their presence is checked."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "benchmarks.gpu"]


def test_every_step_runs_on_a_cpu_and_saves_its_figures(tmp_path):
    flags = [
        "--device=cpu",
        "--rounds=1",
        "--seconds=0.5",
        "--against=round_robin",
        f"--out={tmp_path / 'figures.json'}",
    ]

    done = subprocess.run([*COMMAND, *flags], cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads((tmp_path / "figures.json").read_text())
    greedy = figures["check"]["greedy"]
    assert greedy["same_as_float32"] == greedy["tokens"] > 0
    for name in ("decode of 1", "decode of 8", "prefill"):
        assert {"tokenlane", "transformers"} <= set(figures["speed"][name])
    profile, *loads = figures["agreement"].values()
    assert "step_ms" in profile
    assert [set(load) for load in loads] == [{"bench", "simulated", "replayed"}] * 2
    assert "share one device" in figures["routing"]["note"]
    for name in ("chat_good_pct", "agent_turns_per_s", "batch_s"):
        assert set(figures["routing"][name]) == {"slo", "round_robin"}


def test_a_machine_without_a_gpu_is_pointed_to_the_cpu_form(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    done = subprocess.run(COMMAND, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 2
    assert "--device cpu" in done.stderr
