"""Short runs of the real scheduler over simulated servers."""

import json
from itertools import count

from backends.simulated.profile import Profile
from proxy.config.setup import Source
from tests.support.commands import run
from tokenlane.lab.jobs import Job, Piece
from tokenlane.lab.record_files import write_records
from tokenlane.lab.simulation import SimulatedFleet, Simulation
from tracing.records import new_header

TARGETS = {"ttft_ms": 1000, "ttft_ms_per_1k_tokens": 100, "tpot_ms": 50}
ONE_CLASS = [{"name": "all", **TARGETS}]

_ids = count(10**6)


def job(at_s, prompt_tokens, output_tokens, **fields):
    return Job(at_s, (Piece(next(_ids), prompt_tokens),), output_tokens, **fields)


def simulation(backends=2, profiles=None, tokens_per_event=1, num_prefill=None, **sections):
    config = json.dumps({"classes": ONE_CLASS} | sections).encode()
    setup = Source().load(config, needs_backends=False)
    return Simulation(
        setup, SimulatedFleet(backends, profiles or [Profile()], tokens_per_event, num_prefill)
    )


def good_share(records):
    return sum(record.good for record in records) / len(records)


def saved(folder, records):
    path = folder / f"run-{next(_ids)}.jsonl"
    write_records(path, new_header("simulate", {}, {}), records)
    return path


def findings_of(folder, records):
    result = run("report", saved(folder, records), "--json")
    assert result.exit_code == 0, result.exception
    return json.loads(result.stdout)


def backend_of(record):
    return record.attempts[0].legs[0].backend
