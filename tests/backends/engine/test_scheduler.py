"""The engine's scheduler and block manager, with no model."""

from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from backends.engine.blocks import BlockManager
from backends.engine.scheduler import BatchScheduler
from backends.engine.sequence import Sequence


def next_token(context):
    return hash(tuple(context)) % 3


class Bench:
    """Stands in for the model with a cache of token ids, so a wrong block gives a wrong answer."""

    def __init__(self, num_blocks=64, block_tokens=4, token_budget=16, max_running=8):
        self.blocks = BlockManager(num_blocks, block_tokens)
        self.scheduler = BatchScheduler(self.blocks, token_budget, max_running)
        self.cache = {}

    def add(self, prompt, max_tokens=1, **fields):
        sequence = Sequence(array("I", prompt), max_tokens, **fields)
        self.scheduler.add(sequence)
        return sequence

    def step(self, meanwhile=lambda: None):
        chunks = self.scheduler.plan_step(0.0)
        meanwhile()
        for chunk in chunks:
            for position, token in enumerate(chunk.tokens, chunk.start):
                self.cache[self._slot(chunk, position)] = token
        tokens = [
            next_token(self.cache[self._slot(chunk, position)] for position in range(chunk.end))
            for chunk in chunks
            if chunk.yields_token
        ]
        self.scheduler.end_step(chunks, tokens, 0.0)
        return [(chunk.sequence, len(chunk.tokens)) for chunk in chunks]

    def serve(self, prompt, **fields):
        sequence = self.add(prompt, **fields)
        while self.step():
            pass
        return sequence

    def add_remote(self, prompt, max_tokens=1):
        return self.add(prompt, max_tokens, on_room=lambda: None)

    def receive(self, sequence):
        for position in sequence.to_receive:
            self.cache[self._slot(sequence, position)] = sequence.tokens[position]
        self.scheduler.end_receiving(sequence, 0.0)

    def end_lease(self, sequence):
        prompt = sequence.tokens[: sequence.num_prompt_tokens].tolist()
        assert [self.cache[self._slot(sequence, at)] for at in range(len(prompt))] == prompt
        self.scheduler.end_lease(sequence)

    def _slot(self, chunk, position):
        index, offset = divmod(position, self.blocks.block_tokens)
        return chunk.blocks[index], offset


def test_answers_go_first_and_a_prompt_gets_the_rest_of_the_budget():
    bench = Bench(token_budget=16)
    first, second = bench.add([1, 2], 9), bench.add([3], 9)
    assert bench.step() == [(first, 2), (second, 1)]
    long, late = bench.add(range(30)), bench.add([7] * 5)
    assert bench.step() == bench.step() == [(first, 1), (second, 1), (long, 14)]
    assert bench.step() == [(first, 1), (second, 1), (long, 2), (late, 5)]


def test_whole_blocks_of_a_shared_prefix_are_reused_but_never_the_last_token():
    bench = Bench()
    assert bench.serve(range(12)).num_cached == 0
    assert bench.serve([*range(10), 99, 99]).num_cached == 8
    assert bench.serve(range(12)).num_cached == 8
    assert bench.serve(range(13)).num_cached == 12
    assert bench.serve(range(13), cache_salt="other").num_cached == 0


def test_an_answer_is_cached_for_the_next_turn():
    bench = Bench()
    turn = bench.serve(range(5), max_tokens=8)
    assert bench.serve([*turn.tokens, 7]).num_cached == 12


def test_prompts_that_arrive_together_compute_their_prefix_once():
    bench = Bench()
    first, second = bench.add(range(9)), bench.add(range(9))
    assert bench.step() == [(first, 9), (second, 1)]


def test_a_full_cache_overwrites_the_oldest_tail():
    bench = Bench(num_blocks=6)
    bench.serve(range(13))
    bench.serve(range(100, 113))
    assert bench.serve(range(13)).num_cached == 8


def test_the_newest_answer_gives_way_when_the_cache_is_full():
    bench = Bench(num_blocks=4)
    old, new = bench.add(range(8), 8), bench.add(range(50, 58), 8)
    bench.step()
    assert bench.step() == [(old, 1)]
    assert list(bench.scheduler.waiting) == [new] and bench.scheduler.totals.preemptions == 1


def test_a_lease_holds_its_blocks_until_it_ends():
    bench = Bench(num_blocks=4)
    leased, blocked = bench.serve(range(9), keeps_blocks=True), bench.add(range(50, 58))
    assert bench.step() == []
    bench.end_lease(leased)
    assert bench.step() == [(blocked, 8)]


def test_a_received_prompt_skips_its_cached_blocks_and_goes_ahead_of_a_prefill():
    bench = Bench(token_budget=16)
    bench.serve(range(5))
    remote, long = bench.add_remote(range(11)), bench.add(range(50, 90))
    assert bench.step() == [(long, 16)] and remote.to_receive == range(4, 10)
    bench.receive(remote)
    assert bench.step() == [(remote, 1), (long, 15)]


def test_one_that_is_receiving_counts_as_running():
    bench = Bench(max_running=1)
    remote, other = bench.add_remote(range(11)), bench.add([7])
    assert bench.step() == []
    bench.scheduler.abort(remote)
    assert bench.step() == [(other, 1)]


@settings(max_examples=200)
@given(
    plan=st.lists(
        st.tuples(
            st.sampled_from([{}, {"keeps_blocks": True}, {"on_room": lambda: None}]),
            st.lists(st.integers(0, 1), min_size=1, max_size=14),
            st.integers(1, 10),
        )
        | st.tuples(st.sampled_from(["abort", "let go"]), st.integers(0, 10)),
        max_size=30,
    ),
    block_tokens=st.integers(1, 6),
    token_budget=st.integers(1, 20),
)
def test_any_mix_gives_each_its_own_answer_and_frees_every_block(plan, block_tokens, token_budget):
    bench, sequences = Bench(-(-24 // block_tokens), block_tokens, token_budget), []
    scheduler = bench.scheduler

    def held():
        return [each for each in sequences if each in scheduler.receiving | scheduler.leased]

    def let_go(sequence):
        (bench.end_lease if sequence in scheduler.leased else bench.receive)(sequence)

    for action in plan:
        match action:
            case "abort", at:  # during a step
                leaving = sequences[at : at + 1]
                step = bench.step(lambda leaving=leaving: list(map(scheduler.abort, leaving)))
                assert sum(size for _, size in step) <= token_budget
            case "let go", at:
                bench.step()
                if candidates := held():
                    let_go(candidates[at % len(candidates)])
            case kind, prompt, max_tokens:
                sequences.append(bench.add(prompt, max_tokens, **kind))
    while bench.step() or held():
        for sequence in held():
            let_go(sequence)
    for sequence in sequences:
        assert (
            sequence.finish_reason == "abort" or sequence.num_output_tokens == sequence.max_tokens
        )
        for position in range(sequence.num_prompt_tokens, len(sequence.tokens)):
            assert sequence.tokens[position] == next_token(sequence.tokens[:position])
    assert bench.blocks.num_free == bench.blocks.num_blocks
