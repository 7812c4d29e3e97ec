"""OpenAI's chat and completions APIs, with the fields that vLLM adds."""

from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncIterator
from importlib.metadata import version

from backends.chat_apis.fields import InvalidRequestError, Json, required
from backends.engine.api.choice import OutputChoice, OutputPiece
from backends.engine.api.generation import Generation
from backends.engine.api.replies import Reply, data_event, new_id
from backends.engine.engine import Engine

_FINGERPRINT = f"tokenlane-{version('tokenlane')}"
_DONE = b"data: [DONE]\n\n"

# vLLM's names for the engine's own times, and one for the transfer, which it does not report.
_PHASE_FIELDS = {
    "queue": "queue_time_ms",
    "kv_transfer": "kv_transfer_time_ms",
    "prefill": "time_to_first_token_ms",
    "decode": "generation_time_ms",
}


class _ChoicesReply(Reply):
    """A reply with `choices`. A streamed choice has the form of a whole one, with one token."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    async def whole(self) -> Json:
        by_choice: dict[OutputChoice, list[OutputPiece]] = {
            each: [] for each in self._generation.choices
        }
        async for piece in self._generation.pieces():
            by_choice[piece.choice].append(piece)
        choices = [self._choice(pieces, is_whole=True) for pieces in by_choice.values()]
        return self._body(self.whole_object, choices) | self._prompt_fields() | self._totals()

    async def events(self) -> AsyncIterator[bytes]:
        request, options = self._request, self._request.stream_options
        has_running_usage = options.include_usage and options.continuous_usage_stats
        sends_every_token = request.return_token_ids or request.wants_logprobs
        async for piece in self._generation.pieces():
            if piece.choice.num_tokens == 1 and (opening := self._opening(piece.choice)):
                yield data_event(self._body(self.chunk_object, [opening]) | self._prompt_fields())
            if piece.deltas or piece.choice.finish_reason or sends_every_token:
                chunk = self._body(self.chunk_object, [self._choice([piece], is_whole=False)])
                yield data_event(chunk | {"usage": self._usage()} if has_running_usage else chunk)
        if options.include_usage:
            yield data_event(self._body(self.chunk_object, []) | self._totals())
        yield _DONE

    def error_event(self, error: InvalidRequestError) -> bytes:
        return data_event(self.error(error)) + _DONE

    @abstractmethod
    def _content(self, pieces: list[OutputPiece], is_whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, pieces: list[OutputPiece]) -> Json: ...

    def _opening(self, choice: OutputChoice) -> Json | None:
        """The chunk that goes before a choice's first token, if the API has one."""
        return None

    def _prompt_fields(self) -> Json:
        return {}

    def _choice(self, pieces: list[OutputPiece], is_whole: bool) -> Json:
        choice = pieces[0].choice
        ends_in_calls = choice.finish_reason == "stop" and choice.has_calls
        fields = {
            "index": choice.index,
            **self._content(pieces, is_whole),
            "logprobs": self._logprobs(pieces) if self._request.wants_logprobs else None,
            "finish_reason": "tool_calls" if ends_in_calls else choice.finish_reason,
        }
        if choice.stop_reason is not None:
            fields["stop_reason"] = choice.stop_reason
        if self._request.return_token_ids:
            fields["token_ids"] = [piece.token for piece in pieces]
        return fields

    def _body(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{self._id}",
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }

    def _totals(self) -> Json:
        phases = self._generation.phases.items()
        times = {_PHASE_FIELDS[name]: (end - start) * 1000 for name, (start, end) in phases}
        return {"usage": self._usage(), "metrics": times, "system_fingerprint": _FINGERPRINT}

    def _usage(self) -> Json:
        generation = self._generation
        usage = {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.output_tokens,
            "total_tokens": generation.prompt_tokens + generation.output_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }
        if num_reasoning := generation.reasoning_tokens:
            usage["completion_tokens_details"] = {"reasoning_tokens": num_reasoning}
        return usage


class ChatReply(_ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, engine: Engine, generation: Generation, fields: Json) -> None:
        super().__init__(engine, generation, fields)
        self._num_calls: Counter[OutputChoice] = Counter()

    @staticmethod
    def translate(fields: Json) -> Json:
        return required(fields, "messages")

    def _opening(self, choice: OutputChoice) -> Json:
        delta = {"role": "assistant", "content": ""}
        return {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _prompt_fields(self) -> Json:
        return _prompt_token_ids(self._generation.choices[0], self._request.return_token_ids)

    def _content(self, pieces: list[OutputPiece], is_whole: bool) -> Json:
        choice, message = pieces[0].choice, dict[str, object]()
        texts = {"text": "", "reasoning": ""}
        calls: list[Json] = []
        for kind, text in (delta for piece in pieces for delta in piece.deltas):
            if kind == "call":
                self._num_calls[choice] += 1
                function = {"name": text, "arguments": ""}
                calls.append({"id": new_id("call"), "type": "function", "function": function})
            elif kind != "arguments":
                texts[kind] += text
            elif calls:
                calls[-1]["function"]["arguments"] += text
            else:  # these continue a call that an earlier chunk began
                calls.append({"function": {"arguments": text}})
        if texts["reasoning"]:
            message["reasoning"] = texts["reasoning"]
        if calls:
            numbered = enumerate(calls, start=self._num_calls[choice] - len(calls))
            message["tool_calls"] = calls if is_whole else [{"index": n} | c for n, c in numbered]
        message["content"] = texts["text"] or (None if message else "")
        return {"message": {"role": "assistant"} | message} if is_whole else {"delta": message}

    def _logprobs(self, pieces: list[OutputPiece]) -> Json:
        entries = [self._logprobs_entry(p.token, p.logprobs) for p in pieces if p.logprobs]
        return {"content": entries}


class CompletionReply(_ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, engine: Engine, generation: Generation, fields: Json) -> None:
        super().__init__(engine, generation, fields)
        self._text_offsets: Counter[OutputChoice] = Counter()

    @staticmethod
    def translate(fields: Json) -> Json:
        return required(fields, "prompt")

    def _content(self, pieces: list[OutputPiece], is_whole: bool) -> Json:
        choice = pieces[0].choice
        wants_prompt = self._request.return_token_ids and choice.num_tokens == len(pieces)
        text = "".join(delta.text for piece in pieces for delta in piece.deltas)
        return {"text": text} | _prompt_token_ids(choice, wants_prompt)

    def _logprobs(self, pieces: list[OutputPiece]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for choice, token, _, logprobs in pieces:
            assert logprobs
            entry = self._logprobs_entry(token, logprobs)
            top = {each["token"]: each["logprob"] for each in (*entry["top_logprobs"], entry)}
            row = entry["token"], entry["logprob"], top, self._text_offsets[choice]
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            self._text_offsets[choice] += len(entry["token"])
        return columns


def _prompt_token_ids(choice: OutputChoice, is_wanted: bool) -> Json:
    if not is_wanted:
        return {}
    sequence = choice.sequence
    return {"prompt_token_ids": sequence.tokens[: sequence.num_prompt_tokens].tolist()}
