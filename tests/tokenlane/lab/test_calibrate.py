"""`calibrate`, on simulated servers whose true profiles are known."""

from pathlib import Path
from random import Random

import msgspec
import pytest
from msgspec.structs import replace

from backends.engine.sequence import Sequence
from backends.simulated.profile import Profile
from backends.simulated.tokenizer import ByteTokenizer
from backends.simulated.virtual_time import VirtualClock, VirtualServer
from tests.support.commands import run, run_apart
from tests.support.scripted_server import status
from tokenlane.commands.options import read_profile
from tokenlane.lab.calibration.measuring import Bounds, Measurer
from tokenlane.lab.calibration.profiling import calibration_of
from tokenlane.lab.probe import Probe
from tracing.figures import whole_record_of

PROFILES = Path(__file__).parents[3] / "configs/profiles"
GPU = Profile(request_ms=3, max_running=48, token_budget=2048, cache_tokens=100_000)
CPU = Profile(
    step_ms=45,
    prefill_token_us=3000,
    attention_pair_ns=600,
    batch_ms=20,
    answer_us=6000,
    context_token_ns=4000,
    token_budget=200,
    max_running=12,
    cache_tokens=12_000,
    block_tokens=32,
)


class VirtualProbe(Probe):
    """Each token is seen up to 0.3 ms late."""

    def __init__(self, profile, gives_cached_tokens=True):
        super().__init__(load=None)
        self.clock, self.rng, self.gives_cached_tokens = (
            VirtualClock(),
            Random(0),
            gives_cached_tokens,
        )
        self.server, self.sent = VirtualServer(profile, self.clock), []

    def now(self):
        return self.clock.now

    async def send(self, jobs):
        self.sent.append(jobs)
        started = [self.start(job) for job in jobs]
        self.clock.run()
        for timeline, sequence in started:
            timeline.ended_at = timeline.answer.token_times[0][-1]
            timeline.answer.cached_tokens = (
                sequence.num_cached if self.gives_cached_tokens else None
            )
        return [whole_record_of(timeline) for timeline, _ in started]

    def start(self, job):
        timeline = job.timeline(0, self.now() + job.at_s)
        sequence = Sequence(ByteTokenizer().encode(job.text()), job.output_tokens)
        sequence.on_token = lambda _: timeline.answer.note_token(
            0, self.now() + self.rng.uniform(0, 3e-4)
        )
        self.clock.call_at(timeline.arrived_at, lambda: self.server.submit(sequence))
        return timeline, sequence


async def calibrated(probe, cache_tokens=None, **bounds):
    measurer = Measurer(probe, Bounds(**bounds), cache_tokens, lambda *_: None)
    return calibration_of(await measurer.run())


@pytest.mark.parametrize(
    "true",
    [
        GPU,
        CPU,
        replace(GPU, token_budget=256),
        Profile(max_running=1),
        replace(GPU, token_budget=6000),
        *(replace(read_profile(path), max_running=48) for path in sorted(PROFILES.glob("rtx_*"))),
    ],
)
async def test_a_profile_is_recovered_within_the_time_allowed(true):
    calibration = await calibrated(probe := VirtualProbe(true), true.max_model_len)
    found, batch = calibration.profile, min(8, true.max_running)
    assert found.decode_s(batch, batch * 700) == pytest.approx(
        true.decode_s(batch, batch * 700), 0.05
    )
    assert found.prefill_s(0, 150) == pytest.approx(true.prefill_s(0, 150), rel=0.1)
    mixed_s = [each.costs.prefill_s(150, 150, batch, 10_000) for each in (found, true)]
    assert not true.curve_ms or mixed_s[0] == pytest.approx(mixed_s[1], rel=0.2)
    assert (found.max_running, found.block_tokens) == (true.max_running, true.block_tokens)
    if true.max_running > 1:
        assert found.token_budget == pytest.approx(true.token_budget, rel=0.1)
    assert max(error for work, error in calibration.errors if work.num_decoding) < 0.05
    assert probe.now() < 1.1 * Bounds().budget_s
    assert msgspec.yaml.decode(calibration.yaml("A heading"), type=Profile) == found


@pytest.mark.parametrize("gives_cached_tokens", [True, False])
async def test_without_metrics_the_cache_is_found_by_filling_it(gives_cached_tokens):
    probe = VirtualProbe(GPU, gives_cached_tokens)
    calibration = await calibrated(probe, max_prompt_tokens=8000)
    assert calibration.profile.cache_tokens == pytest.approx(GPU.cache_tokens, rel=0.07)


async def test_what_lies_beyond_its_bounds_is_not_claimed():
    probe = VirtualProbe(GPU)
    findings = (
        await calibrated(probe, 100_000, max_concurrency=10, max_prompt_tokens=900)
    ).estimates
    assert max(map(len, probe.sent)) == 10
    assert max(job.prompt_tokens for jobs in probe.sent for job in jobs) == 900
    assert findings["max_running"].note == "not measured: at least 10"
    assert findings["token_budget"].note == "not measured: at least 900"


async def test_the_command_writes_a_profile_that_simulate_reads(lab):
    (true := lab.folder / "true.yaml").write_text(
        "{step_ms: 4, max_running: 3, cache_tokens: 9216}"
    )
    engine = await lab.started("engine", "--simulate", "--profile", true)
    flags = ("--out", out := lab.folder / "found.yaml", "--max-prompt-tokens=128")
    code, output = await run_apart("calibrate", engine.url, *flags)
    assert code == 0 and "Measuring: prompts" in output and "held out in turn" in output
    assert (read_profile(out).max_running, read_profile(out).cache_tokens) == (3, 9216)
    assert run("simulate", "--profile", out, "--requests=5", "--scale=0.1").exit_code == 0


async def test_a_failure_is_named_and_leaves_no_file(lab):
    server = await lab.server(status(400, b"unknown field ignore_eos"))
    code, output = await run_apart("calibrate", server.url, "--out", lab.folder / "p.yaml")
    assert code == 1 and "HTTP 400: unknown field ignore_eos" in output
    assert not (lab.folder / "p.yaml").exists()
