"""Prints the summaries of runs."""

from collections.abc import Iterable, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from tokenlane.lab.summary import ALL, AnySummary, ClosedLoopSummary, RunSummary, Summary

_HEADINGS = ("requests", "good %", "good tokens %", "unserved", "cached %")
_HEADINGS_MS = ("TTFT p50/p99 ms", "TPOT p50/p99 ms")
_CROWD_HEADINGS = (
    *("users", "turns/s", "good %", "cached %"),
    *("TTFT p50/p90/p99 s", "longest wait s", "unserved"),
)


def plain_console() -> Console:
    """A console with no markup. In a file or a pipe it is wide enough for a whole table."""
    console = Console(markup=False, highlight=False)
    console.width = max(console.width, 150) if not console.is_terminal else console.width
    return console


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*headings, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    plain_console().print(table)


def print_runs(title: str, runs: Mapping[str, AnySummary], heading: str = "run") -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(heading, overflow="fold")
    if crowds := {label: run for label, run in runs.items() if isinstance(run, ClosedLoopSummary)}:
        _print_crowds(table, crowds)
    else:
        _print_classes(table, {label: r for label, r in runs.items() if isinstance(r, RunSummary)})


def _print_crowds(table: Table, runs: Mapping[str, ClosedLoopSummary]) -> None:
    has_chats = any(run.chat_good_pct is not None for run in runs.values())
    for name in (*_CROWD_HEADINGS, *["chats good %"] * has_chats):
        table.add_column(name, justify="right", overflow="fold")
    for label, run in runs.items():
        table.add_row(
            label,
            str(run.users),
            figure(run.turns_per_s, 2),
            figure(run.good_pct, 1),
            figure(run.cached_pct, 1),
            "/".join(figure(each, 2) for each in (run.ttft_p50_s, run.ttft_p90_s, run.ttft_p99_s)),
            figure(run.longest_wait_s, 1),
            str(run.unserved),
            *[figure(run.chat_good_pct, 1)] * has_chats,
        )
    plain_console().print(table)


def _print_classes(table: Table, runs: Mapping[str, RunSummary]) -> None:
    table.add_column("class", overflow="fold")
    has_splits = any(run.classes[ALL].split_pct for run in runs.values())
    for name in (*_HEADINGS, *_HEADINGS_MS, *["split %"] * has_splits):
        table.add_column(name, justify="right", overflow="fold")
    for label, run in runs.items():
        for number, (class_name, summary) in enumerate(run.classes.items()):
            split = [figure(summary.split_pct)] * has_splits
            table.add_row("" if number else label, class_name, *_cells(summary), *split)
        table.add_section()
    console = plain_console()
    console.print(table)
    for label, run in runs.items():
        if run.batch_s is not None:
            console.print(f"{label}: the batch takes {run.batch_s:.1f} s to finish")
        if run.conversation_s is not None:
            console.print(f"{label}: a conversation takes {run.conversation_s:.1f} s on average")


def figure(value: float | None, decimals: int = 0) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _cells(summary: Summary) -> list[str]:
    return [
        str(summary.requests),
        figure(summary.good_pct, 1),
        figure(summary.good_tokens_pct, 1),
        str(summary.unserved),
        figure(summary.cached_pct, 1),
        f"{figure(summary.ttft_p50_ms)}/{figure(summary.ttft_p99_ms)}",
        f"{figure(summary.tpot_p50_ms, 1)}/{figure(summary.tpot_p99_ms, 1)}",
    ]
