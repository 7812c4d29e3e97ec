import pytest

from backends.adapters import read_metrics
from policies.api import EngineReport
from tests.support.wire import fixture

OLD_VLLM = """\
vllm:num_requests_running{model_name="m"} 3.0
vllm:num_requests_waiting{model_name="m"} 1.0
vllm:gpu_cache_usage_perc{model_name="m"} 0.5
vllm:cache_config_info{block_size="16",enable_prefix_caching="False",num_gpu_blocks="100"} 1.0
"""
TWO_ENGINES = """\
vllm:num_requests_running{engine="0"} 2.0
vllm:num_requests_running{engine="1"} 5.0
vllm:num_requests_waiting{engine="0"} 0.0
vllm:num_requests_waiting{engine="1"} 50.0
vllm:num_requests_waiting_by_reason{engine="1",reason="capacity"} 50.0
vllm:kv_cache_usage_perc{engine="0"} 0.1
vllm:kv_cache_usage_perc{engine="1"} 0.9
vllm:cache_config_info{block_size="16",engine="0",kv_cache_size_tokens="None",num_gpu_blocks="10"} 1
vllm:cache_config_info{block_size="16",engine="1",kv_cache_size_tokens="200",num_gpu_blocks="10"} 1
"""
SGLANG = """\
sglang:num_running_reqs{dp_rank="0",tp_rank="0"} 4.0
sglang:num_running_reqs{dp_rank="0",tp_rank="1"} 4.0
sglang:num_running_reqs{dp_rank="1",tp_rank="2"} 1.0
sglang:num_queue_reqs{dp_rank="0",tp_rank="0"} 2.0
sglang:token_usage{dp_rank="0",tp_rank="0"} 0.28
sglang:token_usage{dp_rank="1",tp_rank="2"} NaN
sglang:max_total_num_tokens{dp_rank="0",tp_rank="0"} 1.6e+05
"""


@pytest.mark.parametrize(
    ("page", "kind", "report"),
    [
        (
            fixture("vllm_metrics.txt").decode(),
            "vllm",
            EngineReport(0, 0, 0.0, 11648, True, 125, None, 1753, 384, 0),
        ),
        (OLD_VLLM, "vllm", EngineReport(3, 1, 0.5, 1600, caches_prefixes=False)),
        (TWO_ENGINES, "vllm", EngineReport(7, 50, 0.9, 360)),
        (SGLANG, "sglang", EngineReport(5, 2, 0.28, 160_000)),
        (fixture("llamacpp_metrics.txt").decode(), "llamacpp", EngineReport(0, 0)),
    ],
    ids=["vllm", "old vllm", "two engines", "sglang", "llama.cpp"],
)
def test_load_and_capacity_are_read(page, kind, report):
    adapter, found = read_metrics(page)
    assert (adapter.name, found) == (kind, report)


def test_the_cpu_tier_is_read():
    page = """\
vllm:num_requests_running{engine="0"} 0.0
vllm:prefix_cache_queries_total{engine="0"} 900.0
vllm:prefix_cache_hits_total{engine="0"} 0.0
vllm:external_prefix_cache_hits_total{engine="0"} 512.0
vllm:cache_config_info{engine="0",kv_offloading_size="1.5"} 1.0
"""
    _, report = read_metrics(page)
    assert report == EngineReport(
        0,
        0,
        offload_bytes=3 << 29,
        cache_query_tokens=900,
        cache_hit_tokens=0,
        offload_hit_tokens=512,
    )


@pytest.mark.parametrize("page", ["", "<html></html>", "process_open_fds 7\n"])
def test_a_page_of_no_known_kind_means_unknown(page):
    assert read_metrics(page) is None
