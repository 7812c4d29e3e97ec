import pytest

from policies.api.classes import RequestClass
from policies.api.prompt import Prompt
from policies.predict.lengths import OutputLengths, PromptLengths
from tests.support.virtual_fleet import VirtualFleet, request


def test_short_prompts_do_not_skew_the_ratio_and_token_arrays_are_exact():
    lengths = PromptLengths()
    for _ in range(50):
        lengths.learn("m", text_bytes=20, tokens=34)
    assert lengths.estimate("m", Prompt(text_bytes=40_000)) == 10_000
    lengths.learn("m", text_bytes=3000, tokens=1000)
    assert lengths.estimate("m", Prompt(text_bytes=300, num_token_ids=77)) == 177


def test_tokenising_becomes_rare():
    lengths = PromptLengths()
    times = [tick / 100 for tick in range(6000) if lengths.claim_sample("m", 5000, tick / 100)]
    assert times[1] < 1 and len(times) < 15


def taught(*lessons, **options):
    lengths = OutputLengths(**options)
    for fields, output_tokens in lessons:
        for _ in range(5):
            lengths.learn(request(**fields), output_tokens)
    return lengths


def test_the_narrowest_group_with_enough_answers_decides():
    lengths = taught(({"system_hash": 1}, 30), ({"system_hash": 2}, 900), ({"system_hash": 3}, 950))
    assert lengths.expect(request(system_hash=1)) == 30
    assert lengths.expect(request(system_hash=4)) == 900
    assert lengths.expect(request(model="unheard-of")) == 256


def test_an_answer_cut_by_max_tokens_can_only_raise_the_expectation():
    assert (
        taught(({}, 700), ({"max_tokens": 1}, 1), ({"max_tokens": 1}, 1)).expect(request()) == 700
    )
    assert taught(({"max_tokens": 2000}, 2000)).expect(request()) == 2000


def test_endless_system_prompts_take_bounded_memory_and_keep_the_wide_group():
    lengths = taught(*(({"system_hash": n}, 40) for n in range(500)), max_groups=50)
    assert len(lengths._recent.items()) == 50 and lengths.expect(request(system_hash=-1)) == 40


@pytest.mark.parametrize(
    ("num_tokens", "name"),
    [(2048, "short_prompt_short_answer"), (2049, "long_prompt_short_answer")],
)
def test_a_huge_max_tokens_does_not_make_a_long_answer(num_tokens, name):
    classified = VirtualFleet().scheduler.classify(request(b"word" * num_tokens, max_tokens=32_000))
    assert classified.request_class.name == name


def test_only_a_class_with_no_targets_takes_the_default_ones():
    assert RequestClass("bare").targets(5000) == (1500, 50, None)
    assert RequestClass("paced", tpot_ms=20).targets(5000) == (None, 20, None)
