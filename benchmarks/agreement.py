"""How well `simulate` predicts one real server, from a calibrated profile and from records.

At each rate it runs `bench` through a new proxy, and simulates the same workload twice: with the
profile, and as a replay of that proxy's records with no other flag.
"""

import argparse
import asyncio
import subprocess
import tempfile
from pathlib import Path

import yaml

from benchmarks.processes import TOKENLANE, proxies
from tokenlane.lab.record_files import RecordReader
from tokenlane.lab.summary import Summary, summarise


def summary_of(out: Path, *command: object) -> Summary:
    arguments = [*TOKENLANE, *map(str, command), f"--records={out}"]
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    return summarise(list(RecordReader([out])))


async def measure(options: argparse.Namespace, rate: float, seed: int, folder: Path) -> None:
    flags = [f"--config={options.config}", f"--workload={options.workload}", f"--rate={rate}"]
    flags += [f"--scale={options.scale}", f"--requests={round(rate * options.seconds)}"]
    flags += [f"--seed={seed}"]
    served = folder / f"served-{rate}.jsonl"
    config = yaml.safe_load(options.config.read_text())
    config |= {"backends": [{"url": options.url}], "records": {"path": str(served)}}
    async with proxies(1, config) as [proxy]:
        live = summary_of(folder / f"bench-{rate}.jsonl", "bench", proxy.url, *flags)
        await asyncio.sleep(0.5)  # for the last records to be written
    flags += [f"--profile={options.profile}", "--backends=1"]
    runs = {
        "bench": live,
        "calibrated": summary_of(folder / f"calibrated-{rate}.jsonl", "simulate", *flags),
        "replayed": summary_of(folder / f"replay-{rate}.jsonl", "simulate", "--workload", served),
    }
    for name, run in runs.items():
        ttft, tpot = (
            _beside(run.ttft_p50_ms, live.ttft_p50_ms),
            _beside(run.tpot_p50_ms, live.tpot_p50_ms),
        )
        good = f"{run.good_pct:5.1f} ({run.good_pct - live.good_pct:+5.1f})"
        print(f"{rate:5g}/s {run.requests:4} {name:11} TTFT {ttft}  TPOT {tpot}  good % {good}")


def _beside(value_ms: float | None, live_ms: float | None) -> str:
    return f"{value_ms:7.1f} ms ({value_ms / live_ms - 1:+4.0%})" if value_ms and live_ms else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="a running server")
    parser.add_argument("--profile", type=Path, required=True, help="from `tokenlane calibrate`")
    parser.add_argument("--config", type=Path, default=Path("benchmarks/small_model.yaml"))
    parser.add_argument("--rates", type=float, nargs="+", required=True)
    parser.add_argument("--workload", default="mix")
    parser.add_argument("--scale", type=float, default=0.05)
    parser.add_argument("--seconds", type=float, default=60, help="of arrivals at each rate")
    parser.add_argument("--keep", type=Path, help="a folder for the records")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for seed, rate in enumerate(options.rates):
            asyncio.run(measure(options, rate, seed, (options.keep or Path(folder)).resolve()))


if __name__ == "__main__":
    main()
