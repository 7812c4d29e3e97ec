import pytest

from backends.adapters import read_metrics
from policies.api import EngineReport
from tests.support.scripted_server import status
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
vllm:num_requests_waiting_by_reason{engine="1",reason="capacity"} 45.0
vllm:num_requests_waiting_by_reason{engine="1",reason="deferred"} 5.0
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
sglang:generation_tokens_total{model_name="m"} 11.0
sglang:realtime_tokens_total{dp_rank="0",tp_rank="0",mode="decode"} 70.0
sglang:realtime_tokens_total{dp_rank="0",tp_rank="1",mode="decode"} 70.0
sglang:realtime_tokens_total{dp_rank="0",tp_rank="0",mode="prefill_compute"} 900.0
"""
TRTLLM = """\
trtllm_num_requests_running{engine_type="pytorch"} 8.0
trtllm_num_requests_waiting{engine_type="pytorch"} 2.0
trtllm_kv_cache_utilization{engine_type="pytorch"} 0.6
trtllm_kv_cache_max_blocks{engine_type="pytorch"} 100.0
trtllm_kv_cache_tokens_per_block{engine_type="pytorch"} 32.0
"""


@pytest.mark.parametrize(
    ("page", "kind", "report"),
    [
        (
            fixture("vllm_metrics.txt").decode(),
            "vllm",
            EngineReport(0, 0, 0.0, 11648, True, 125, None, 128, preemptions=0),
        ),
        (OLD_VLLM, "vllm", EngineReport(3, 1, 0.5, 1600, caches_prefixes=False, block_tokens=16)),
        (TWO_ENGINES, "vllm", EngineReport(7, 45, 0.9, 280, block_tokens=16)),
        (SGLANG, "sglang", EngineReport(5, 2, 0.28, 160_000, output_tokens=70)),
        (TRTLLM, "trtllm", EngineReport(8, 2, 0.6, 3200, block_tokens=32)),
        (fixture("llamacpp_metrics.txt").decode(), "llamacpp", EngineReport(0, 0)),
    ],
    ids=["vllm", "old vllm", "two engines", "sglang", "tensorrt-llm", "llama.cpp"],
)
def test_load_and_capacity_are_read(page, kind, report):
    reading = read_metrics(page)
    assert (reading.adapter.name, reading.combined, reading.is_asleep) == (kind, report, False)


def test_the_cpu_tier_is_read():
    page = """\
vllm:num_requests_running{engine="0"} 0.0
vllm:cache_config_info{engine="0",kv_offloading_size="1.5"} 1.0
"""
    assert read_metrics(page).combined == EngineReport(
        0,
        0,
        offload_bytes=3 << 29,
    )


@pytest.mark.parametrize("page", ["", "<html></html>", "process_open_fds 7\n"])
def test_a_page_of_no_known_kind_means_unknown(page):
    assert read_metrics(page) is None


def test_a_nodes_engines_are_counted_from_zero_and_share_the_summed_blocks():
    page = "".join(
        f'vllm:num_requests_running{{engine="{engine}"}} {engine}\n'
        f'vllm:cache_config_info{{engine="{engine}",block_size="16",num_gpu_blocks="30"}} 1\n'
        for engine in (10, 8, 9)
    )
    assert read_metrics(page).by_rank == {
        rank: EngineReport(8 + rank, 0, kv_capacity_tokens=160, block_tokens=16)
        for rank in range(3)
    }


@pytest.mark.parametrize("value", ["-1", "1e308", "+Inf"])
def test_an_impossible_figure_is_left_out(value):
    page = "vllm:num_requests_running 1\n" + f"vllm:num_requests_waiting {value}\n" * 2
    assert read_metrics(page).combined == EngineReport(1, 0)


def test_a_page_of_too_many_series_is_not_parsed():
    with pytest.raises(ValueError, match="too many series"):
        read_metrics("vllm:num_requests_running 1\n" * 10_000)


TIER = 'vllm:kv_offload_config_info{cpu_kv_cache_size_bytes="%s",cpu_kv_cache_size_tokens="%s"} 1'


@pytest.mark.parametrize(
    ("page", "size_bytes", "tokens"),
    [
        (TIER % (4096, 32), 4096, 32),
        (TIER % (64, None), 64, None),
        ('lmcache:local_cache_usage{worker_id="0"} 3.8e9', 2**32, None),
        ("lmcache:local_cache_usage 0", None, None),
        ("sglang:hicache_host_total_tokens 90000", None, 90_000),
    ],
)
def test_a_cpu_tier_is_found_however_it_is_set_up(page, size_bytes, tokens):
    load = "sglang:num_running_reqs" if "sglang" in page else "vllm:num_requests_running"
    report = read_metrics(f"{load} 0\n{page}\n").combined
    assert (report.offload_bytes, report.offload_tokens) == (size_bytes, tokens)


async def test_nim_is_read_at_its_own_path_and_by_its_own_names(lab):
    server = await lab.server(owner="system")
    page = b"num_requests_running 3\nnum_requests_waiting 1\ngpu_cache_usage_perc 0.5\n"
    server.pages["/v1/metrics"] = status(200, page, "text/plain")
    proxy = await lab.proxy([server])
    await proxy.metric_reaches("backend_engine_running", 3)
    assert await proxy.metric("backend_kv_usage") == 0.5
