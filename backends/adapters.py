"""The differences between kinds of server: their metrics, and what they take."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from policies.api import EngineReport

MAX_RANKS = 256
# Parsing is slow, so these bound the time that one page can take from the event loop.
_MAX_LINES, _MAX_PARSED_BYTES = 32 * MAX_RANKS, 1 << 20
_MAX_VALUE = 2.0**63
_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]+)?")
_TIER_BYTES, _LMCACHE_USAGE = "cpu_kv_cache_size_bytes", "lmcache:local_cache_usage"

_Series = defaultdict[str, list[Sample]]


class TokenizeRoute(NamedTuple):
    path: str = "/tokenize"
    text_field: str = "prompt"


class Adapter(NamedTuple):
    """The capabilities of one kind of server: what it reports, and what it accepts."""

    name: str
    metrics: tuple[str, ...]
    """The metrics to read, without its prefix. The first identifies this kind of server."""
    read: Callable[[_Series], dict[int, EngineReport]]
    tokenize_route: TokenizeRoute = TokenizeRoute()
    rank_headers: tuple[str, ...] = ()
    """The request headers that choose a data-parallel rank."""
    salted_routes: tuple[str, ...] = ()
    """The starts of the paths on which `cache_salt` does no harm."""
    gives_usage_on_request: bool = False
    """Whether `include_usage` adds one event to a stream, and changes nothing else."""
    continues_from_ids: bool = False
    """Whether its streams give token ids on request, and it can carry an answer on from them."""
    adapter_routes: tuple[str, ...] | None = None
    """The routes on which it applies the LoRA adapter `base:adapter`, if it needs that name."""
    has_prefix: bool = True
    """Whether its metrics begin with its name."""


class Reading(NamedTuple):
    """The result of reading one page of metrics."""

    adapter: Adapter
    by_rank: Mapping[int, EngineReport]
    is_asleep: bool

    @property
    def combined(self) -> EngineReport:
        """One report for all ranks. The server then picks the rank, so the fullest cache counts."""
        reports = self.by_rank.values()
        usages = [each.kv_usage for each in reports if each.kv_usage is not None]
        return EngineReport(
            num_running=sum(each.num_running for each in reports),
            num_waiting=sum(each.num_waiting for each in reports),
            kv_usage=max(usages, default=None),
            kv_capacity_tokens=_sum_known(each.kv_capacity_tokens for each in reports),
            caches_prefixes=all(each.caches_prefixes for each in reports),
            output_tokens=_sum_known(each.output_tokens for each in reports),
            offload_bytes=_sum_known(each.offload_bytes for each in reports),
            block_tokens=max(each.block_tokens or 0 for each in reports) or None,
            preemptions=_sum_known(each.preemptions for each in reports),
            offload_tokens=_sum_known(each.offload_tokens for each in reports),
        )


def _sum_known(values: Iterable[int | None]) -> int | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _total(samples: Collection[Sample]) -> int:
    return round(sum(sample.value for sample in samples))


def _count(samples: Collection[Sample]) -> int | None:
    return _total(samples) if samples else None


def _largest(samples: Collection[Sample]) -> float | None:
    return max((sample.value for sample in samples), default=None)


def _labelled(samples: Iterable[Sample], label: str, value: str) -> list[Sample]:
    return [sample for sample in samples if sample.labels.get(label) == value]


def _label_number(labels: Mapping[str, str], name: str) -> float:
    """A setting from an info metric's labels, or 0 if it is not set."""
    return float(labels[name]) if _NUMBER.fullmatch(labels.get(name, "")) else 0.0


def _by_rank(series: _Series, label: str, load_gauge: str) -> dict[int, _Series]:
    """The series of each rank that reports a load, or all as rank 0 if the label has no ranks."""
    names = {sample.labels.get(label, "") for sample in series[load_gauge]}
    if len(names) > MAX_RANKS or not all(name.isdecimal() for name in names):
        return {0: series}
    ranks: dict[str, _Series] = {name: defaultdict(list) for name in sorted(names, key=int)}
    for metric, samples in series.items():
        for sample in samples:
            name = sample.labels.get(label, "" if len(names) > 1 else next(iter(names)))
            if name in ranks:
                ranks[name][metric].append(sample)
    return {int(name): own for name, own in ranks.items()}


def _lmcache_bytes(series: _Series) -> int:
    """An upper bound on LMCache's CPU tier. It shows only its use, so that is rounded up."""
    used_bytes = _total(series[_LMCACHE_USAGE])
    return used_bytes and max(2**30, 1 << used_bytes.bit_length())


def _read_vllm(series: _Series) -> dict[int, EngineReport]:
    engines = _by_rank(series, "engine", "num_requests_running").values()

    def report(own: _Series) -> EngineReport:
        configs = own["cache_config_info"] or series["cache_config_info"]
        config = configs[0].labels if configs else {}
        # Each engine's series repeats the sum of all engines' blocks, but has its own tokens.
        num_blocks = _label_number(config, "num_gpu_blocks") // len(engines)
        block_tokens = int(_label_number(config, "block_size"))
        in_blocks = num_blocks * block_tokens
        tiers = own["kv_offload_config_info"] or series["kv_offload_config_info"]
        tier = next((each.labels for each in tiers if each.labels.get(_TIER_BYTES)), {})
        offload_bytes = (
            _label_number(tier, _TIER_BYTES)
            or _label_number(config, "kv_offloading_size") * 2**30
            or _lmcache_bytes(series) / len(engines)
        )
        # Other requests wait for an adapter or a transfer, which is no sign of a full engine.
        lacking_room = _labelled(own["num_requests_waiting_by_reason"], "reason", "capacity")
        return EngineReport(
            num_running=_total(own["num_requests_running"]),
            num_waiting=_total(lacking_room or own["num_requests_waiting"]),
            kv_usage=_largest(own["kv_cache_usage_perc"] or own["gpu_cache_usage_perc"]),
            kv_capacity_tokens=int(_label_number(config, "kv_cache_size_tokens") or in_blocks)
            or None,
            caches_prefixes=config.get("enable_prefix_caching") != "False",
            output_tokens=_total(own["generation_tokens_total"]) or None,
            preemptions=_count(own["num_preemptions_total"]),
            offload_bytes=round(offload_bytes) or None,
            offload_tokens=int(_label_number(tier, "cpu_kv_cache_size_tokens")) or None,
            block_tokens=block_tokens or None,
        )

    # A node's labels may start at 4, but its header counts its own engines from 0.
    return dict(enumerate(map(report, engines)))


def _read_sglang(series: _Series) -> dict[int, EngineReport]:
    def gauge(samples: list[Sample]) -> int:
        """The largest series. Tensor and pipeline ranks repeat it, and priorities divide it."""
        return round(_largest(samples) or 0)

    return {
        rank: EngineReport(
            num_running=gauge(own["num_running_reqs"]),
            num_waiting=gauge(own["num_queue_reqs"]),
            kv_usage=_largest(own["token_usage"]),
            kv_capacity_tokens=gauge(own["max_total_num_tokens"]) or None,
            # Its generation_tokens_total moves only when a request ends.
            output_tokens=gauge(_labelled(own["realtime_tokens_total"], "mode", "decode")) or None,
            preemptions=_count(own["num_retracted_requests_total"]),
            offload_tokens=gauge(own["hicache_host_total_tokens"]) or None,
        )
        for rank, own in _by_rank(series, "dp_rank", "num_running_reqs").items()
    }


def _read_trtllm(series: _Series) -> dict[int, EngineReport]:
    """Reads TensorRT-LLM. Its token counter is left out, as it moves only when a request ends."""
    block_tokens = _largest(series["kv_cache_tokens_per_block"]) or 0
    report = EngineReport(
        num_running=_total(series["num_requests_running"]),
        num_waiting=_total(series["num_requests_waiting"]),
        kv_usage=_largest(series["kv_cache_utilization"]),
        kv_capacity_tokens=round(_total(series["kv_cache_max_blocks"]) * block_tokens) or None,
        block_tokens=round(block_tokens) or None,
    )
    return {0: report}


def _read_nim(series: _Series) -> dict[int, EngineReport]:
    running, waiting = series["num_requests_running"], series["num_requests_waiting"]
    return {
        0: EngineReport(_total(running), _total(waiting), _largest(series["gpu_cache_usage_perc"]))
    }


def _read_llamacpp(series: _Series) -> dict[int, EngineReport]:
    running, waiting = series["requests_processing"], series["requests_deferred"]
    return {0: EngineReport(_total(running), _total(waiting))}


VLLM = Adapter(
    "vllm",
    (
        "num_requests_running",
        "num_requests_waiting",
        "num_requests_waiting_by_reason",
        "kv_cache_usage_perc",
        "gpu_cache_usage_perc",
        "cache_config_info",
        "generation_tokens_total",
        "engine_sleep_state",
        "num_preemptions_total",
        "kv_offload_config_info",
    ),
    _read_vllm,
    rank_headers=("x-data-parallel-rank",),
    salted_routes=("/",),
    gives_usage_on_request=True,
    continues_from_ids=True,
)
SGLANG = Adapter(
    "sglang",
    (
        "num_running_reqs",
        "num_queue_reqs",
        "token_usage",
        "max_total_num_tokens",
        "realtime_tokens_total",
        "hicache_host_total_tokens",
        "num_retracted_requests_total",
    ),
    _read_sglang,
    TokenizeRoute(path="/v1/tokenize"),
    # Its OpenAI routes read the first, and /generate only the second.
    rank_headers=("x-data-parallel-rank", "x-override-routed-dp-rank"),
    salted_routes=("/",),
    gives_usage_on_request=True,
    adapter_routes=(
        *("/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/embeddings", "/v1/score"),
    ),
)
_TRTLLM = Adapter(
    "trtllm",
    (
        "num_requests_running",
        "num_requests_waiting",
        "kv_cache_utilization",
        "kv_cache_max_blocks",
        "kv_cache_tokens_per_block",
    ),
    _read_trtllm,
    salted_routes=("/v1/chat/completions",),  # it refuses a key that a route does not know
)
_LLAMACPP = Adapter(
    "llamacpp",
    ("requests_processing", "requests_deferred"),
    _read_llamacpp,
    TokenizeRoute(text_field="content"),
)
_NIM = Adapter(
    "nim",
    ("num_requests_running", "num_requests_waiting", "gpu_cache_usage_perc"),
    _read_nim,
    has_prefix=False,
)
BY_OWNER = {"vllm": VLLM, "tokenlane": VLLM, "sglang": SGLANG}
"""The kinds of server that a model card's `owned_by` gives away."""


def read_metrics(text: str) -> Reading | None:
    """Reads a page of metrics, or returns None if it is from no known kind of server.

    Raises ValueError if the page is malformed.
    """
    text = "\n" + text
    for adapter in (VLLM, SGLANG, _TRTLLM, _LLAMACPP, _NIM):
        prefix = f"{adapter.name}[:_]" if adapter.has_prefix else ""
        # A page is some 70 KB of histograms, which would cost far more to parse than to skip.
        wanted = rf"\n(?:{prefix}(?:{'|'.join(adapter.metrics)})|{_LMCACHE_USAGE})[{{ ].{{0,8192}}"
        lines = [found[0] for found in islice(re.finditer(wanted, text), _MAX_LINES + 1)]
        if len(lines) > _MAX_LINES or sum(map(len, lines)) > _MAX_PARSED_BYTES:
            raise ValueError("the page has too many series")
        series: _Series = defaultdict(list)
        for line in lines:
            for sample in _usable_samples(line):
                series[re.sub(f"^{prefix}", "", sample.name)].append(sample)
        if series[adapter.metrics[0]]:
            awake = _labelled(series["engine_sleep_state"], "sleep_state", "awake")
            return Reading(adapter, adapter.read(series), not all(each.value for each in awake))
    return None


@lru_cache(maxsize=2048)
def _usable_samples(line: str) -> list[Sample]:
    """Parses one line. It is cached because the longest line, the cache's config, never changes."""
    families = text_string_to_metric_families(line)
    return [
        sample for each in families for sample in each.samples if 0 <= sample.value < _MAX_VALUE
    ]
