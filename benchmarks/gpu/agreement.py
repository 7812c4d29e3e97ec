"""Calibrates one engine, and compares what `simulate` predicts with what `bench` measures."""

import asyncio
import json
import subprocess
from pathlib import Path

import yaml

from benchmarks.gpu.plan import Plan
from benchmarks.processes import TOKENLANE, proxies
from tokenlane.lab.record_files import RecordReader
from tokenlane.lab.summary import summarise

_MIN_CALIBRATION_S = 16


def calibrate(plan: Plan, url: str, profile: Path) -> object:
    """Writes the profile, and returns its keys."""
    budget_s = max(_MIN_CALIBRATION_S, 4 * plan.seconds)
    _tokenlane("calibrate", url, f"--out={profile}", f"--budget-s={budget_s}")
    return yaml.safe_load(profile.read_text())


async def compare(plan: Plan, url: str, profile: Path, rate: float) -> dict[str, object]:
    """Runs `bench` through a new proxy, and simulates that from the profile and from records."""
    folder = profile.parent / f"rate-{rate}"
    folder.mkdir()
    config, served = folder / "config.yaml", folder / "served.jsonl"
    config.write_text(json.dumps(plan.config))
    flags = [f"--config={config}", "--workload=mix", f"--scale={plan.prompt_scale / 2}"]
    flags += [f"--rate={rate}", f"--requests={max(4, round(rate * plan.seconds))}"]

    def figures(name: str, *command: str) -> dict[str, float | None]:
        _tokenlane(*command, f"--records={folder / name}")
        run = summarise(list(RecordReader([folder / name])))
        return {key: getattr(run, key) for key in ("ttft_p50_ms", "tpot_p50_ms", "good_pct")}

    sections = {"backends": [{"url": url}], "records": {"path": str(served)}}
    async with proxies(1, plan.config | sections) as [proxy]:
        measured = figures("bench", "bench", proxy.url, *flags)
        await asyncio.sleep(0.5)  # for the last records to be written
    return {
        "bench": measured,
        "simulated": figures(
            "simulated", "simulate", *flags, f"--profile={profile}", "--backends=1"
        ),
        "replayed": figures("replayed", "simulate", f"--workload={served}"),
    }


def _tokenlane(*arguments: str) -> None:
    done = subprocess.run([*TOKENLANE, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"`tokenlane {arguments[0]}` failed:\n{done.stdout}{done.stderr}")
