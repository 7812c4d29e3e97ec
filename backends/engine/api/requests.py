"""The engine's requests, which have the fields of OpenAI's chat and completions APIs.

A field that the engine cannot honour is refused, not ignored.
"""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from backends.chat_apis.fields import InvalidRequestError, Json, convert, without_nulls
from backends.engine.api.chat_inputs import ChatMessage, ChatTool
from backends.engine.chat.conversation import Conversation
from backends.engine.chat.grammar import Schema
from backends.engine.sequence import MAX_TOP_LOGPROBS, Sampling

MAX_CHOICES = 128
_DEFAULT_COMPLETION_TOKENS = 16

# Parameters that are not supported, with the values at which they ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "background": (False,),
    "best_of": (1,),
    "echo": (False,),
    "include_reasoning": (True,),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "suffix": ("",),
    "truncation": ("disabled",),
    # These are SGLang's, and vllm-router adds them to every request.
    "no_stop_trim": (False,),
    "return_hidden_states": (False,),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
}
_WITHOUT_EFFECT = frozenset(
    {"metadata", "prediction", "priority", "prompt_cache_key", "prompt_cache_options"}
    | {"prompt_cache_retention", "request_id", "safety_identifier", "service_tier", "store", "user"}
)

_Positive = Annotated[int, Meta(ge=1)]
_Token = Annotated[int, Meta(ge=0)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_NumTop = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
_Stop = Annotated[str, Meta(min_length=1, max_length=1024)]


class StreamOptions(Struct, frozen=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _TransferSteps(Struct, frozen=True):
    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    prompt_token_ids: list[_Token] | None = None
    """Token ids that replace the rendered template of a chat, as in vLLM."""


class _JsonSchema(Struct):
    schema: Json


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("it needs `json_schema`")


class TokenizeRequest(Struct, kw_only=True):
    """The fields that decide a prompt's tokens."""

    model: str | None = None
    prompt: str | list[Any] | None = None
    messages: list[ChatMessage] | None = None
    tools: list[ChatTool] = []
    tool_choice: Literal["none", "auto", "required"] | ChatTool = "auto"
    add_special_tokens: bool | None = None
    """Whether to add special tokens. By default a `prompt` gets them and `messages` do not."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}

    def __post_init__(self) -> None:
        if self.messages is not None and self.prompt is not None:
            raise InvalidRequestError("prompt", "Send `prompt` or `messages`, not both.")
        if self.messages == []:
            raise InvalidRequestError("messages", "`messages` is empty.")
        if self.tools and self.prompt is not None:
            raise InvalidRequestError("tools", "`tools` needs `messages`, not `prompt`.")
        if self.continue_final_message and self.add_generation_prompt:
            message = "`continue_final_message` needs `add_generation_prompt: false`."
            raise InvalidRequestError("continue_final_message", message)
        if self.must_call and not self.callable_tools:
            raise InvalidRequestError(
                "tool_choice", "`tool_choice` asks for a tool that `tools` lacks."
            )

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def callable_tools(self) -> dict[str, Schema]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, ChatTool):
            functions = [each for each in functions if each.name == self.tool_choice.function.name]
        return {function.name: function.schema for function in functions}

    def conversation(self) -> Conversation:
        effort, tools = self.reasoning_effort, [] if self.tool_choice == "none" else self.tools
        return Conversation(
            [message.for_template() for message in self.messages or ()],
            [tool.function.for_template() for tool in tools],
            self.add_generation_prompt,
            self.continue_final_message,
            ({"enable_thinking": effort != "none"} if effort else {}) | self.chat_template_kwargs,
        )


class GenerateRequest(TokenizeRequest, kw_only=True):
    """A prompt and the settings of its output. Every API's request is translated into this."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[
        dict[str, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=4096)
    ] = {}
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=32)] = []
    stop_token_ids: Annotated[list[_Token], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    logprobs: bool | _NumTop = False
    top_logprobs: _NumTop = 0
    return_token_ids: bool = False
    response_format: _ResponseFormat | None = None
    parallel_tool_calls: bool = True
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    kv_transfer_params: _TransferSteps = _TransferSteps()

    def __post_init__(self) -> None:
        super().__post_init__()
        is_one_token = (self.max_completion_tokens or self.max_tokens) == 1 and not self.stream
        if self.is_prefill_only and (self.kv_transfer_params.do_remote_prefill or not is_one_token):
            needs = "`max_tokens: 1`, no `stream` and no `do_remote_prefill`"
            raise InvalidRequestError("kv_transfer_params", f"`do_remote_decode` needs {needs}.")
        if self.top_logprobs and not self.wants_logprobs:
            raise InvalidRequestError("top_logprobs", "`top_logprobs` needs `logprobs: true`.")
        for name in ("continue_final_message", "ignore_eos") if self.is_constrained else ():
            if getattr(self, name):
                others = "`response_format` or a forced tool call"
                raise InvalidRequestError(name, f"`{name}` cannot be combined with {others}.")

    @property
    def is_prefill_only(self) -> bool:
        return bool(self.kv_transfer_params.do_remote_decode)

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not False  # 0 asks for those of the chosen tokens

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, ChatTool)

    @property
    def text_schema(self) -> Schema | None:
        match self.response_format:
            case _ResponseFormat("json_object"):
                return Schema({"type": "object"})
            case _ResponseFormat("json_schema", _JsonSchema(schema)):
                return Schema(schema)
        return None

    @property
    def is_constrained(self) -> bool:
        return self.must_call or self.text_schema is not None

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def sampling(self, defaults: Sampling, vocab_size: int) -> Sampling:
        biased = [int(key) if key.isdecimal() and len(key) < 12 else -1 for key in self.logit_bias]
        check_tokens(biased, "logit_bias", vocab_size)
        check_tokens(self.stop_token_ids, "stop_token_ids", vocab_size)
        given = without_nulls({name: getattr(self, name) for name in Sampling._fields})
        given["logit_bias"] = tuple(zip(biased, self.logit_bias.values(), strict=True))
        given["top_k"] = max(0, given.get("top_k", defaults.top_k))
        if not isinstance(self.logprobs, bool):
            given["top_logprobs"] = self.logprobs
        return defaults._replace(**given)

    def output_limit(self, prompt_tokens: int, max_model_len: int) -> int:
        room = max_model_len - prompt_tokens
        sizes = f"The prompt has {prompt_tokens} tokens, and the context holds {max_model_len}"
        if room < 1:
            param = "messages" if self.messages else "prompt"
            raise InvalidRequestError(param, f"{sizes}, which leaves no room for an answer.")
        asked = self.max_completion_tokens or self.max_tokens
        if asked and asked > room:
            param = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
            raise InvalidRequestError(param, f"{sizes}, so `{param}` can be at most {room}.")
        limit = asked or (room if self.messages else min(room, _DEFAULT_COMPLETION_TOKENS))
        if self.min_tokens > limit:
            raise InvalidRequestError(
                "min_tokens", f"`min_tokens` is over the answer's limit of {limit}."
            )
        return limit


class DetokenizeRequest(Struct):
    tokens: list[_Token]
    model: str | None = None


R = TypeVar("R", bound=TokenizeRequest | DetokenizeRequest)


def check_tokens(tokens: list[int], param: str, vocab_size: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        raise InvalidRequestError(param, f"`{param}` must hold token ids below {vocab_size}.")


def parse(fields: Json, kind: type[R], model_name: str) -> R:
    for name in sorted(fields.keys() - set(kind.__struct_fields__) - _WITHOUT_EFFECT):
        if fields[name] not in _NEUTRAL_VALUES.get(name, ()):
            raise InvalidRequestError(name, f"`{name}` is not supported by this engine.")
    request = convert(fields, kind)
    if request.model and request.model != model_name:
        message = f"The model `{request.model}` is not served here; `{model_name}` is."
        raise InvalidRequestError("model", message, status=404)
    return request
