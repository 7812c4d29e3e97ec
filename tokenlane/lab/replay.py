"""Reads what a simulation needs to replay a recorded run."""

from pathlib import Path
from typing import NamedTuple

from proxy.config.recorded import RecordedConfig, recorded_config
from tokenlane.lab.clock_time import ALL_TIME, TimeRange
from tokenlane.lab.history import all_files
from tokenlane.lab.jobs import LabError
from tokenlane.lab.record_files import RecordReader, holds_records, is_replayed
from tokenlane.lab.recorded_fleet import RecordedFleet, fleet_of
from tokenlane.lab.sessions import BUILT_IN_SESSIONS
from tokenlane.lab.summary import RunSummary
from tokenlane.lab.synthetic import SYNTHETIC
from tracing.records import Brief


class Replay(NamedTuple):
    """A recorded run. A simulation takes from it whatever the flags and the config leave open."""

    fleet: RecordedFleet
    config: RecordedConfig
    records: list[Brief]
    """The records that are replayed, in the order of arrival."""
    torn_lines: list[str]

    @classmethod
    def find(cls, source: str, period: TimeRange = ALL_TIME) -> "Replay | None":
        """Reads the run if the workload is a record file, and gives None otherwise."""
        if source in (*SYNTHETIC, BUILT_IN_SESSIONS) or not holds_records(Path(source)):
            if period.is_bounded:
                raise LabError(f"--since and --until select from records, and {source} has none")
            return None
        reader = RecordReader(all_files([Path(source)]), period)
        reader.is_brief = True
        if not (records := list(reader)) and period.is_bounded:
            raise LabError(f"{source}: no request arrived {period.in_words()}")
        config = recorded_config(reader.headers[-1].setup if reader.headers else {})
        fleet = fleet_of(reader.headers, records)
        replayed = sorted(filter(is_replayed, records), key=lambda record: record.arrived_s)
        return cls(fleet, config, replayed, reader.torn_lines)

    def summary(self, num_requests: int | None) -> RunSummary:
        return RunSummary.of((), self.records[:num_requests])
