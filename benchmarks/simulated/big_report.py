"""The time and memory of `report` on a long history: one simulated run, repeated.

python -m benchmarks.simulated big_report [--records 5000000]
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import msgspec

from benchmarks.processes import TOKENLANE
from proxy.config.setup import Source
from tokenlane.lab.clock_time import iso
from tokenlane.lab.simulation import SimulatedFleet, Simulation
from tokenlane.lab.workload import Workload
from tracing.records import new_header

_RUN = Workload("chat", 2000, rate=12)
_START_UNIX_S = 1_770_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=5_000_000)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.jsonl")
        middle_s = _START_UNIX_S + _write_history(path, parser.parse_args().records) / 2
        print(f"The history has {path.stat().st_size / 1e9:.1f} GB.")
        ten_minutes = f"--since={iso(middle_s)}", f"--until={iso(middle_s + 600)}"
        _measure("report on ten minutes", "report", path, *ten_minutes)
        _measure("compare of those with themselves", "compare", path, path, *ten_minutes)
        _measure("report on all of it", "report", path)


def _write_history(path: Path, num_records: int) -> float:
    """Returns its length in seconds."""
    simulation = Simulation(Source().load(b"{}", needs_backends=False), SimulatedFleet(4))
    records, encode = simulation.run(_RUN.jobs()), msgspec.json.Encoder().encode_lines
    records.sort(key=lambda each: each.arrived_s + each.ended_ms / 1000)
    duration_s = max(each.arrived_s for each in records)
    with path.open("wb") as file:
        file.write(encode([new_header("serve", {}, {}, _START_UNIX_S)]))
        for _ in range(num_records // len(records)):
            file.write(encode(records))
            for record in records:
                record.arrived_s += duration_s
    return records[0].arrived_s


def _measure(name: str, *words: str | Path) -> None:
    process = subprocess.Popen([*TOKENLANE, *words, "--no-replay"], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The {name} failed.")
    cpu_s, memory_mb = used.ru_utime + used.ru_stime, used.ru_maxrss / 2**10
    print(f"The {name} takes {cpu_s:.1f} s of CPU and {memory_mb:.0f} MB.", flush=True)
