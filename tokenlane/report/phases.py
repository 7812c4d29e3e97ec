"""Splits each request's time into phases, by the engine's own figures or else by inference."""

from dataclasses import dataclass

import numpy as np

from tokenlane.lab.fitting import fit_relative
from tokenlane.report.columns import Columns, Floats, Mask
from tracing.timeline import Outcome

# Among prompts of one size, those within this percentile are taken not to have queued in the
# engine.
_UNQUEUED_PERCENTILE = 20
# Under overload even those have queued, so the ones this far above the fitted curve are dropped.
_QUEUED_RATIO = 1.5
_NUM_FITS = 4


@dataclass
class Phases:
    """Each record's phases. The times are in milliseconds."""

    served: Mask
    split: Mask
    from_engine: Mask
    uncached_tokens: Floats
    proxy_queue: Floats
    engine_queue: Floats
    prefill: Floats
    transport: Floats
    transfer: Floats
    decode_admission: Floats
    decode: Floats

    @property
    def handover(self) -> Floats:
        return self.transfer + self.decode_admission

    @property
    def start(self) -> Floats:
        """TTFT, or its estimate where the reply was not streamed."""
        return self.proxy_queue + self.engine_queue + self.prefill + self.transport + self.handover


def split_into_phases(run: Columns) -> Phases:
    cached = np.where(
        np.isnan(run["cached_tokens"]), run["predicted_cached_tokens"], run["cached_tokens"]
    )
    uncached = np.maximum(np.nan_to_num(run["prompt_tokens"]) - np.nan_to_num(cached), 1)
    served = run.has_outcome(Outcome.OK) & ~np.isnan(run["last_token_ms"])
    from_engine = served & ~np.isnan(run["engine_prefill_ms"])
    split, proxy_queue = ~np.isnan(run["handed_over_ms"]), run["dispatched_ms"]
    prefilled_ms = np.where(split, run["handed_over_ms"], run["ttft_ms"])
    is_timed = ~np.isnan(prefilled_ms)
    on_backend = np.where(is_timed, prefilled_ms, run["last_token_ms"]) - proxy_queue

    unqueued = _unqueued_prefill_ms(run, uncached, on_backend, served & is_timed)
    prefill = np.where(from_engine, run["engine_prefill_ms"], np.minimum(unqueued, on_backend))
    engine_queue = np.where(is_timed, on_backend - prefill, 0)
    engine_queue = np.where(from_engine, np.nan_to_num(run["engine_queue_ms"]), engine_queue)
    transport = np.where(is_timed, on_backend - prefill - engine_queue, 0).clip(0)
    phases = Phases(
        served,
        split,
        from_engine,
        uncached,
        proxy_queue,
        engine_queue,
        prefill,
        transport,
        np.nan_to_num(run["transfer_ms"]),
        np.nan_to_num(run["decode_admission_ms"]),
        decode=np.zeros(len(run)),
    )
    phases.decode = (run["last_token_ms"] - phases.start).clip(0)
    return phases


def _unqueued_prefill_ms(run: Columns, uncached: Floats, waited_ms: Floats, known: Mask) -> Floats:
    """Estimates prefill time, with transport, by a fit to the quickest requests of each size."""
    pairs = uncached * (np.nan_to_num(run["prompt_tokens"]) - uncached / 2).clip(0)
    features = np.column_stack([np.ones(len(run)), uncached, pairs])
    sizes, quick = np.floor(2 * np.log2(uncached)), np.zeros(len(run), dtype=bool)
    rate = waited_ms / uncached
    for size in np.unique(sizes[known]):
        alike = known & (sizes == size)
        quick |= alike & (rate <= np.percentile(rate[alike], _UNQUEUED_PERCENTILE))
    quick &= waited_ms > 0
    if not quick.any():
        return np.zeros(len(run))
    for _ in range(_NUM_FITS):
        curve: Floats = features @ fit_relative(features[quick], waited_ms[quick])
        quick &= waited_ms <= _QUEUED_RATIO * curve
    return curve
