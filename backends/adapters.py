"""What differs between kinds of server: the names of their metrics, and how they tokenise."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from policies.api import EngineReport

_Series = defaultdict[str, list[Sample]]
_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]+)?")


class Tokenizer(NamedTuple):
    path: str = "/tokenize"
    text_field: str = "prompt"


class Adapter(NamedTuple):
    name: str
    gauges: tuple[str, ...]
    """The first is the one by which this kind of server is known."""
    read: Callable[[_Series], EngineReport]
    tokenizer: Tokenizer = Tokenizer()


def _total(samples: list[Sample]) -> int:
    return round(sum(sample.value for sample in samples))


def _count(samples: list[Sample]) -> int | None:
    """The sum of a counter's series, or None if the server has no such counter."""
    return _total(samples) if samples else None


def _label_number(labels: dict[str, str], name: str) -> float:
    """A setting from an info metric's labels, or 0 if it is not set."""
    return float(labels[name]) if _NUMBER.fullmatch(labels.get(name, "")) else 0.0


def _fullest(samples: list[Sample]) -> float | None:
    """The server picks the engine, so a request may land on the fullest."""
    return max((sample.value for sample in samples), default=None)


def _read_vllm(series: _Series) -> EngineReport:
    configs = [sample.labels for sample in series["cache_config_info"]]

    def capacity_tokens(config: dict[str, str]) -> int:
        in_blocks = _label_number(config, "num_gpu_blocks") * _label_number(config, "block_size")
        return int(_label_number(config, "kv_cache_size_tokens") or in_blocks)

    offload_gib = sum(_label_number(config, "kv_offloading_size") for config in configs)
    return EngineReport(
        num_running=_total(series["num_requests_running"]),
        num_waiting=_total(series["num_requests_waiting"]),
        kv_usage=_fullest(series["kv_cache_usage_perc"] or series["gpu_cache_usage_perc"]),
        kv_capacity_tokens=sum(map(capacity_tokens, configs)) or None,
        caches_prefixes=all(config.get("enable_prefix_caching") != "False" for config in configs),
        output_tokens=_total(series["generation_tokens_total"]) or None,
        offload_bytes=round(offload_gib * 2**30) or None,
        cache_query_tokens=_count(series["prefix_cache_queries_total"]),
        cache_hit_tokens=_count(series["prefix_cache_hits_total"]),
        offload_hit_tokens=_count(series["external_prefix_cache_hits_total"]),
    )


def _read_sglang(series: _Series) -> EngineReport:
    def per_engine(gauge: str) -> list[Sample]:
        """Tensor and pipeline ranks repeat the figures of their data-parallel rank."""
        by_rank: dict[tuple[str | None, ...], Sample] = {}
        for sample in sorted(series[gauge], key=lambda sample: sample.value):
            by_rank[sample.labels.get("dp_rank"), sample.labels.get("model_name")] = sample
        return list(by_rank.values())

    return EngineReport(
        num_running=_total(per_engine("num_running_reqs")),
        num_waiting=_total(per_engine("num_queue_reqs")),
        kv_usage=_fullest(series["token_usage"]),
        kv_capacity_tokens=_total(per_engine("max_total_num_tokens")) or None,
    )


def _read_llamacpp(series: _Series) -> EngineReport:
    return EngineReport(_total(series["requests_processing"]), _total(series["requests_deferred"]))


_ADAPTERS = (
    Adapter(
        "vllm",
        (
            "num_requests_running",
            "num_requests_waiting",
            "kv_cache_usage_perc",
            "gpu_cache_usage_perc",
            "cache_config_info",
            "generation_tokens_total",
            "prefix_cache_queries_total",
            "prefix_cache_hits_total",
            "external_prefix_cache_hits_total",
        ),
        _read_vllm,
    ),
    Adapter(
        "sglang",
        ("num_running_reqs", "num_queue_reqs", "token_usage", "max_total_num_tokens"),
        _read_sglang,
        Tokenizer(path="/v1/tokenize"),
    ),
    Adapter(
        "llamacpp",
        ("requests_processing", "requests_deferred"),
        _read_llamacpp,
        Tokenizer(text_field="content"),
    ),
)


def read_metrics(text: str) -> tuple[Adapter, EngineReport] | None:
    """None if the page is from no known kind of server. Raises ValueError if it is malformed."""
    for adapter in _ADAPTERS:
        # A page is some 70 KB of histograms, which would cost far more to parse than to skip.
        wanted = rf"\n{adapter.name}[:_](?:{'|'.join(adapter.gauges)})[{{ ].*"
        series: _Series = defaultdict(list)
        for line in re.findall(wanted, "\n" + text):
            for sample in _finite_samples(line):
                series[sample.name[len(adapter.name) + 1 :]].append(sample)
        if series[adapter.gauges[0]]:
            return adapter, adapter.read(series)
    return None


@lru_cache(maxsize=2048)
def _finite_samples(line: str) -> list[Sample]:
    """Cached, since the longest line, the cache's configuration, never changes."""
    families = text_string_to_metric_families(line)
    return [sample for each in families for sample in each.samples if math.isfinite(sample.value)]
