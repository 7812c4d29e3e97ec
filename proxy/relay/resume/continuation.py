"""Makes the request that asks a backend for the rest of an answer.

The prompt and the answer so far go as token ids, so no chat template can trim or re-split them.
A plain answer goes to /v1/completions. One that needs the backend's tool or reasoning parser goes
to the chat route, where vLLM takes the ids in `kv_transfer_params.prompt_token_ids`.
"""

from typing import NamedTuple

import msgspec

from proxy.protocol.body_edits import TRANSFER_PARAMS, fields_of, with_usage
from proxy.protocol.errors import RequestError
from proxy.protocol.intake import Intake
from proxy.protocol.routes import CHAT, Api, Route
from proxy.protocol.sse import event_data
from proxy.relay.resume.as_chat import as_chats
from proxy.relay.resume.chunks import ChunkWriter
from proxy.relay.resume.eligibility import MAX_BODY_BYTES, obstacle_in, value_of
from proxy.relay.resume.messages import MessagesWriter
from proxy.relay.resume.responses import ResponsesWriter
from proxy.relay.resume.resume_point import (
    Ask,
    CannotResume,
    check_parsers,
    point_from_ids,
    point_from_text,
)
from proxy.relay.resume.splice import ResumePoint, Splice
from proxy.relay.resume.transcript import Transcript
from proxy.relay.resume.writer import Json, Writer

_COMPLETIONS = "/v1/completions"
_DEFAULT_COMPLETION_TOKENS = 16
# The keys of a chat that mean the same in a completion.
_SAMPLING_FIELDS = frozenset(
    {"model", "temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "logit_bias"}
    | {"stop", "stop_token_ids", "ignore_eos", "min_tokens", "allowed_token_ids", "user"}
    | {"skip_special_tokens", "spaces_between_special_tokens", "priority", "cache_salt"}
    | {"vllm_xargs", "watermarking"}
)


class Continuation(NamedTuple):
    path: str
    body: bytes
    splice: Splice


class Resumable:
    """What it takes to resume one streamed request."""

    def __init__(self, route: Route, intake: Intake, wants_usage: bool = False) -> None:
        self._route = route
        self.body = intake.body
        """The body of a first call to a backend that can resume, which asks for token ids."""
        self.adds_usage = False
        self.transcript: Transcript | None = None
        """What the client has been sent, or None if the request could never be resumed."""
        self.backend_obstacle: str | None = None
        """Why no answer of the backend that got the first call can be resumed, if that is so."""
        self._obstacle: str | None = "body"
        if len(self.body) > MAX_BODY_BYTES or isinstance(
            fields := fields_of(self.body), RequestError
        ):
            return
        self._obstacle = obstacle_in(route, intake.request, fields)
        if self._obstacle is None:
            adds_ids = route.api is Api.OPENAI and not value_of(fields, "return_token_ids")
            self.transcript = Transcript(hides_token_ids=adds_ids)
            if adds_ids:
                self.body = msgspec.json.encode({**fields, "return_token_ids": True})
            if wants_usage and intake.lacks_usage and (asking := with_usage(self.body)):
                self.body, self.adds_usage = asking, True

    def obstacle(self) -> str | None:
        """The reason why the answer cannot be resumed, if one is known."""
        in_transcript = self.transcript.obstacle if self.transcript else None
        return self._obstacle or self.backend_obstacle or in_transcript

    def rule_out(self, reason: str) -> None:
        self._obstacle = reason

    async def continuation(self, ask: Ask, context_tokens: int | None) -> Continuation | None:
        """The request for the rest of the answer, or None if the original body will do.

        That is so when the client has had no text. Raises CannotResume.
        """
        assert self.transcript
        if not (events := self.transcript.events()):
            return None
        try:
            fields = msgspec.json.decode(self.body, type=Json)
            writer = self._writer(fields)
            for data in filter(None, map(event_data, events)):
                writer.read(msgspec.json.decode(data, type=Json))
            fields["model"] = fields.get("model") or writer.model
            chat, point = await self._find_point(writer, fields, ask)
            rest = self._continuation(writer, chat, point, context_tokens)
            if rest.path == CHAT.path:
                await check_parsers(writer, chat, point, ask)
            return rest
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise CannotResume("unreadable") from None

    def _writer(self, fields: Json) -> Writer:
        if self._route.api is Api.OPENAI:
            return ChunkWriter(self._route == CHAT, fields.get("stream_options") or {})
        return MessagesWriter() if self._route.api is Api.ANTHROPIC else ResponsesWriter()

    async def _find_point(self, writer: Writer, fields: Json, ask: Ask) -> tuple[Json, ResumePoint]:
        if self._route.api is Api.OPENAI:
            return fields, await point_from_ids(writer, fields, ask)
        chats = as_chats(self._route.api, fields)
        if self._route.api is Api.RESPONSES:
            # Its stream gives the prompt's length only at the end. This prefill stays cached.
            probe = fields | {"stream": False, "max_output_tokens": 1, "store": False}
            reply = await ask(self._route.path, probe)
            writer.prompt_tokens = reply and reply["usage"]["input_tokens"]
        return await point_from_text(writer, chats, ask)

    def _continuation(
        self, writer: Writer, chat: Json, point: ResumePoint, context_tokens: int | None
    ) -> Continuation:
        ids, num_delivered = point.prompt_ids + point.answer_ids, len(point.answer_ids)
        cap = chat.get("max_completion_tokens") or chat.get("max_tokens")
        if "messages" not in chat and "max_tokens" not in chat:
            cap = _DEFAULT_COMPLETION_TOKENS
        if context_tokens:
            cap = min(cap or context_tokens, context_tokens - len(point.prompt_ids))
        has_reasoning = any(block.kind == "reasoning" for block in writer.blocks)
        needs_chat = chat.get("tools") or chat.get("logprobs") or has_reasoning or not cap
        if "messages" in chat and needs_chat:
            path, body = CHAT.path, chat | {TRANSFER_PARAMS: {"prompt_token_ids": ids}}
            body.pop("max_completion_tokens", None)
        else:
            kept = chat.keys() & _SAMPLING_FIELDS if "messages" in chat else chat.keys()
            path, body = _COMPLETIONS, {name: chat[name] for name in kept} | {"prompt": ids}
        stop = chat.get("stop") or []
        is_spent = cap is not None and cap <= num_delivered
        splice = Splice(writer, point, [stop] if isinstance(stop, str) else stop, is_spent)
        if splice.matches_stops:
            del body["stop"]
        if chat.get("min_tokens"):
            body["min_tokens"] = max(0, chat["min_tokens"] - num_delivered)
        body["max_tokens"] = max(1, cap - num_delivered) if cap else None
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        return Continuation(path, msgspec.json.encode(body | {"return_token_ids": True}), splice)
