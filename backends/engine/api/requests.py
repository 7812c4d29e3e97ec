"""Reads a request's body, and refuses what the engine could not honour."""

from array import array
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from backends.engine.engine import Engine
from backends.engine.sequence import Sampling

_MAX_CHOICES = 128
_DEFAULT_COMPLETION_TOKENS = 16

# Parameters that are not supported, with the values at which they ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "min_p": (0,),
    "modalities": (["text"],),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}
_WITHOUT_EFFECT = frozenset(
    {"metadata", "parallel_tool_calls", "priority", "prompt_cache_key", "request_id"}
    | {"safety_identifier", "service_tier", "store", "user"}
)

_Positive = Annotated[int, Meta(ge=1)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]


class RequestError(Exception):
    def __init__(self, param: str | None, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.status = param, status


class StreamOptions(Struct, frozen=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _TransferSteps(Struct, frozen=True):
    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None


class _Part(Struct):
    type: str
    text: str = ""


class _Message(Struct):
    role: str
    content: str | list[_Part] | None = None
    tool_calls: list[object] | None = None

    def for_template(self) -> dict[str, str]:
        parts = self.content if isinstance(self.content, list) else []
        unsupported = {part.type for part in parts} - {"text"}
        for kind in unsupported | ({"tool_calls"} if self.tool_calls else set()):
            raise RequestError("messages", f"`messages` holds `{kind}`; only text is supported.")
        text = self.content if isinstance(self.content, str) else "\n".join(p.text for p in parts)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class TokenizeRequest(Struct, kw_only=True):
    model: str | None = None
    prompt: str | list[Any] | None = None
    messages: list[_Message] | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def tokenize(self, engine: Engine) -> "list[array[int]]":
        """One array for each prompt."""
        if self.messages is not None and self.prompt is not None:
            raise RequestError("prompt", "Send `prompt` or `messages`, not both.")
        if self.messages is None:
            is_batch = isinstance(self.prompt, list) and self.prompt
            prompts = self.prompt if is_batch and type(is_batch[0]) is not int else [self.prompt]
            return [_tokens_of(prompt, engine) for prompt in prompts or ()]
        if not self.messages:
            raise RequestError("messages", "`messages` is empty.")
        messages = [message.for_template() for message in self.messages]
        try:
            tokens = engine.tokenizer.encode_chat(messages, self.chat_template_kwargs)
        except ValueError as error:
            raise RequestError("messages", f"`messages` cannot be used: {error}.") from None
        if not tokens:
            raise RequestError("messages", "`messages` makes an empty prompt.")
        return [tokens]


class GenerateRequest(TokenizeRequest, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Meta(ge=1, le=_MAX_CHOICES)] = 1
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=32)] = []
    ignore_eos: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    kv_transfer_params: _TransferSteps = _TransferSteps()

    def __post_init__(self) -> None:
        # A prefill's one token is thrown away, so it may as well be the end of the answer.
        if self.min_tokens > (1 if self.is_prefill_only else 0):
            raise RequestError("min_tokens", "`min_tokens` is not supported by this engine.")
        is_one_token = (self.max_completion_tokens or self.max_tokens) == 1 and not self.stream
        if self.is_prefill_only and (self.kv_transfer_params.do_remote_prefill or not is_one_token):
            needs = "`max_tokens: 1`, no `stream` and no `do_remote_prefill`"
            raise RequestError("kv_transfer_params", f"`do_remote_decode` needs {needs}.")

    @property
    def is_prefill_only(self) -> bool:
        return bool(self.kv_transfer_params.do_remote_decode)

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, max(0, self.top_k))

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def tokenize(self, engine: Engine) -> "list[array[int]]":
        prompts = super().tokenize(engine)
        if len(prompts) * self.n > _MAX_CHOICES:
            raise RequestError("n", f"The prompts times `n` are over {_MAX_CHOICES} choices.")
        if len(prompts) > 1 and (self.is_prefill_only or self.kv_transfer_params.do_remote_prefill):
            raise RequestError("prompt", "`kv_transfer_params` needs `prompt` to be one prompt.")
        return prompts

    def answer_limit(self, prompt_tokens: int, max_model_len: int) -> int:
        room = max_model_len - prompt_tokens
        sizes = f"The prompt has {prompt_tokens} tokens, and the context holds {max_model_len}"
        if room < 1:
            param = "messages" if self.messages else "prompt"
            raise RequestError(param, f"{sizes}, which leaves no room for an answer.")
        asked = self.max_completion_tokens or self.max_tokens
        if asked and asked > room:
            param = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
            raise RequestError(param, f"{sizes}, so `{param}` can be at most {room}.")
        return asked or (room if self.messages else min(room, _DEFAULT_COMPLETION_TOKENS))


R = TypeVar("R", bound=TokenizeRequest)
S = TypeVar("S", bound=Struct)


def read_fields(body: bytes) -> dict[str, Any]:
    """Those that ask for something."""
    try:
        given = msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise RequestError(None, f"The body is not a JSON object: {error}.") from None
    fields = {name: value for name, value in given.items() if value is not None}
    if fields.get("logprobs") is False:  # whereas 0 asks for those of the chosen tokens
        del fields["logprobs"]
    return fields


def convert(fields: dict[str, Any], kind: type[S]) -> S:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).removesuffix("`").partition(" - at `$.")
        raise RequestError(place, f"`{place}` is invalid: {problem}.") from None


def parse(fields: dict[str, Any], kind: type[R], model_name: str) -> R:
    for name in sorted(fields.keys() - set(kind.__struct_fields__) - _WITHOUT_EFFECT):
        if fields[name] not in _NEUTRAL_VALUES.get(name, ()):
            raise RequestError(name, f"`{name}` is not supported by this engine.")
    request = convert(fields, kind)
    if request.model and request.model != model_name:
        message = f"The model `{request.model}` is not served here; `{model_name}` is."
        raise RequestError("model", message, status=404)
    return request


def _tokens_of(prompt: object, engine: Engine) -> "array[int]":
    vocab_size = engine.tokenizer.vocab_size
    if isinstance(prompt, str) and prompt:
        tokens = engine.tokenizer.encode(prompt)
    elif not prompt:
        tokens = array("I")
    elif isinstance(prompt, list) and all(type(t) is int and 0 <= t < vocab_size for t in prompt):
        tokens = array("I", prompt)
    else:
        raise RequestError("prompt", f"`prompt` must be text, or token ids below {vocab_size}.")
    if not tokens:
        raise RequestError("prompt", "`prompt` is empty.")
    return tokens
