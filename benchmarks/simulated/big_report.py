"""The time and memory of `tokenlane report` on a million records: one simulated run, repeated."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from proxy.config.setup import Source
from tokenlane.lab.simulation import SimulatedFleet, Simulation
from tokenlane.lab.workload import Workload
from tracing.records import new_header

_NUM_RECORDS = 1_000_000
_RUN = Workload("mix", 2000, rate=12)


def main() -> None:
    records = Simulation(Source().load(b"{}", needs_backends=False), SimulatedFleet(4)).run(
        _RUN.jobs()
    )
    duration_s, encode = records[-1].arrived_s, msgspec.json.Encoder().encode_lines
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.jsonl")
        with path.open("wb") as file:
            file.write(encode([new_header("simulate", {}, {})]))
            for _ in range(_NUM_RECORDS // len(records)):
                file.write(encode(records))
                for record in records:
                    record.arrived_s += duration_s
        started_at = time.perf_counter()
        command = [
            sys.executable,
            "-m",
            "tokenlane",
            "report",
            str(path),
            f"--html={folder}/r.html",
            "--no-replay",
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(
            f"{path.stat().st_size / 1e9:.1f} GB with "
            f"{sum(len(record.gaps_us) for record in records) / len(records):.0f} gaps a record: "
            f"{time.perf_counter() - started_at:.0f} s, "
            f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**10:.0f} MB"
        )
