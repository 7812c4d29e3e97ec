"""Prepares a request on a thread: renders its template, tokenises it and compiles its grammar."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from backends.chat_apis.fields import InvalidRequestError, Json
from backends.engine.api.requests import (
    MAX_CHOICES,
    GenerateRequest,
    TokenizeRequest,
    check_tokens,
    parse,
)
from backends.engine.chat.conversation import Reasoning
from backends.engine.chat.grammar import answer_grammar
from backends.engine.chat.parser import AnswerParser
from backends.engine.engine import Engine, Tokenizer
from backends.engine.sequence import Grammar, Sampling

_MAX_GRAMMAR_BYTES = 256 << 10
_SLICE_CHARACTERS = 16_384
# Cutting a text in two adds fewer tokens than this.
_TOKENS_PER_CUT = 64
_USUAL_CHARACTERS_PER_TOKEN = 4


class Prompts(NamedTuple):
    tokens: "list[array[int]]"
    reasoning: Reasoning = "none"


class Prepared(NamedTuple):
    request: GenerateRequest
    sampling: Sampling
    prompts: "list[array[int]]"
    new_grammar: Callable[[], Grammar] | None
    new_parser: Callable[[], AnswerParser] | None
    """Makes a parser of reasoning and tool calls. It is None if the output is all text."""


def prepare(fields: Json, engine: Engine) -> Prepared:
    request, tokenizer = parse(fields, GenerateRequest, engine.model_name), engine.tokenizer
    sampling = request.sampling(engine.default_sampling, tokenizer.vocab_size)
    prompts, reasoning = tokenize(request, tokenizer, engine.max_model_len)
    if len(prompts) * request.n > MAX_CHOICES:
        raise InvalidRequestError("n", f"The prompts times `n` are over {MAX_CHOICES} choices.")
    transfer = request.kv_transfer_params
    if len(prompts) > 1 and (transfer.do_remote_decode or transfer.do_remote_prefill):
        raise InvalidRequestError("prompt", "`kv_transfer_params` needs `prompt` to be one prompt.")
    output_so_far = array("I")
    if request.messages and (given := transfer.prompt_token_ids):
        check_tokens(given, "kv_transfer_params", tokenizer.vocab_size)
        [templated], prompts = prompts, [array("I", given)]
        if prompts[0][: len(templated)] == templated:
            output_so_far = prompts[0][len(templated) :]
    if output_so_far and request.is_constrained:
        raise InvalidRequestError("kv_transfer_params", "A constrained answer cannot be continued.")
    if request.wants_logprobs:
        tokenizer.token_bytes(0)  # the first call builds a table, which would stall the streams
    new_grammar = _compile(request, tokenizer, reasoning) if request.is_constrained else None
    tools, style = request.callable_tools, tokenizer.chat_format.tools
    is_plain = not tools and reasoning == "none"
    text_so_far = "" if is_plain else tokenizer.decode(output_so_far.tolist())

    def new_parser() -> AnswerParser:
        parser = AnswerParser(style, tools, reasoning, request.allows_parallel_calls)
        parser.skip(text_so_far)
        return parser

    return Prepared(request, sampling, prompts, new_grammar, None if is_plain else new_parser)


def tokenize(request: TokenizeRequest, tokenizer: Tokenizer, max_tokens: int) -> Prompts:
    """Tokenises the prompts. One that is far over `max_tokens` is refused early."""
    if request.messages is None:
        prompt = request.prompt
        is_batch = isinstance(prompt, list) and prompt and type(prompt[0]) is not int
        batch = prompt if is_batch and prompt else [prompt]
        if len(batch) > MAX_CHOICES:
            raise InvalidRequestError("prompt", f"`prompt` holds over {MAX_CHOICES} prompts.")
        adds_special = request.add_special_tokens is not False
        return Prompts([_tokens_of(each, tokenizer, max_tokens, adds_special) for each in batch])
    conversation = request.conversation().adapted_to(tokenizer.chat_format)
    try:
        text = tokenizer.render_chat(conversation)
    except ValueError as error:
        raise InvalidRequestError("messages", f"`messages` cannot be used: {error}.") from None
    _refuse_if_far_too_long(text, "messages", tokenizer, max_tokens)
    if not (tokens := tokenizer.encode(text, bool(request.add_special_tokens))):
        raise InvalidRequestError("messages", "`messages` makes an empty prompt.")
    has_reasoning = tokenizer.chat_format.has_reasoning
    return Prompts([tokens], conversation.reasoning_after(text) if has_reasoning else "none")


def _tokens_of(
    prompt: object, tokenizer: Tokenizer, max_tokens: int, add_special_tokens: bool
) -> "array[int]":
    vocab_size = tokenizer.vocab_size
    if isinstance(prompt, str) and prompt:
        _refuse_if_far_too_long(prompt, "prompt", tokenizer, max_tokens)
        tokens = tokenizer.encode(prompt, add_special_tokens)
    elif not prompt:
        tokens = array("I")
    elif isinstance(prompt, list) and all(type(t) is int and 0 <= t < vocab_size for t in prompt):
        tokens = array("I", prompt)
    else:
        raise InvalidRequestError(
            "prompt", f"`prompt` must be text, or token ids below {vocab_size}."
        )
    if not tokens:
        raise InvalidRequestError("prompt", "`prompt` is empty.")
    return tokens


def _refuse_if_far_too_long(text: str, param: str, tokenizer: Tokenizer, max_tokens: int) -> None:
    """Counts a suspiciously long text in slices, and stops as soon as it is over the limit."""
    if len(text) <= max(_SLICE_CHARACTERS, max_tokens * _USUAL_CHARACTERS_PER_TOKEN):
        return
    num_tokens = 0
    for start in range(0, len(text), _SLICE_CHARACTERS):
        piece = text[start : start + _SLICE_CHARACTERS]
        num_tokens += len(tokenizer.encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
        if num_tokens > max_tokens:
            sizes = f"{len(text)} characters, which are more than the {max_tokens} tokens"
            raise InvalidRequestError(param, f"The prompt has {sizes} that the context holds.")


def _compile(
    request: GenerateRequest, tokenizer: Tokenizer, reasoning: Reasoning
) -> Callable[[], Grammar]:
    param = "tools" if request.must_call else "response_format"
    text = None if request.must_call else request.text_schema
    tools, is_parallel = request.callable_tools, request.allows_parallel_calls
    try:
        grammar = answer_grammar(tokenizer.chat_format, reasoning, text, tools, is_parallel)
        if len(grammar) > _MAX_GRAMMAR_BYTES:
            raise ValueError(f"its schemas are over {_MAX_GRAMMAR_BYTES >> 10} KiB")
        return tokenizer.compile_grammar(grammar)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(param, f"`{param}` cannot be enforced: {error}.") from None
