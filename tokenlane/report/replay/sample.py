"""Picks the stretch of a run that is replayed, and reads its requests again."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from tokenlane.lab.jobs import Job, LabError
from tokenlane.lab.record_files import RecordReader, jobs_of
from tokenlane.report.columns import Columns, Mask, Rows
from tracing.records import Record
from tracing.timeline import Outcome

_MIN_REQUESTS, _REQUESTS_PER_BACKEND, _MAX_REQUESTS = 1000, 125, 5000
# A replay begins with empty caches and queues, so this share of a later stretch is not scored.
_LEAD_IN_SHARE = 0.25


class Sample(NamedTuple):
    rows: Rows
    records: list[Record]
    jobs: list[Job]
    scored: Mask
    """Whether each job counts toward the result."""
    is_whole_run: bool


def take_sample(run: Columns, judged: Mask, missed: Mask, num_backends: int) -> Sample:
    size = min(max(_MIN_REQUESTS, _REQUESTS_PER_BACKEND * num_backends), _MAX_REQUESTS)
    is_own_work = ~run.has_outcome(Outcome.CLIENT_ERROR) & (run["hosted"] == 0)
    valid = np.flatnonzero(is_own_work & (run["prompt_tokens"] > 0))
    in_order, lead_in = valid[np.argsort(run["arrived_s"][valid], kind="stable")], 0
    if not (is_whole_run := len(in_order) <= size):
        lead_in = int(size * _LEAD_IN_SHARE)
        first = _onset(missed[in_order], lead_in, size)
        in_order, lead_in = in_order[first : first + size], lead_in if first else 0
    by_row = _read_again(run, set(in_order.tolist()))
    generates = np.array([by_row[row].generates for row in in_order], dtype=bool)
    scored = (judged[in_order] & (np.arange(len(in_order)) >= lead_in))[generates]
    if not scored.any():
        raise LabError("no request asks for an answer that could be simulated")
    records = [by_row[row] for row in in_order[generates]]
    served = {model for backend in run.fleet.backends for model in backend.models}
    jobs = [
        job._replace(model=record.model if record.model in served else None)
        for job, record in zip(jobs_of(records), records, strict=True)
    ]
    return Sample(in_order[generates], records, jobs, scored, is_whole_run)


def _onset(missed: Mask, lead_in: int, size: int) -> int:
    """The start of the stretch with the most misses after the calmest lead-in."""
    totals = np.append(0, missed.cumsum())
    starts = np.arange(len(missed) - size + 1)
    early = totals[starts + lead_in] - totals[starts]
    return int((totals[starts + size] - totals[starts + lead_in] - early).argmax())


def _read_again(run: Columns, rows: set[int]) -> dict[int, Record]:
    """Reads those rows whole, since the first reading kept few of the prompts' prefixes."""
    if not all(path.is_file() for path in run.files):
        raise LabError("the records came through a pipe, which cannot be read twice")
    reader, found = RecordReader(run.files, run.period), {}
    for row, record in enumerate(islice(reader, max(rows, default=-1) + 1)):
        if row in rows and isinstance(record, Record) and record.id == run.ids[row]:
            found[row] = record
        reader.is_brief = row + 1 not in rows
    if len(found) < len(rows):
        raise LabError("the records changed while they were being read")
    return found
