"""vLLM's two-step `kv_transfer_params` handshake, by which a prefill is handed to a decoder."""

from typing import Any

import msgspec

from proxy.protocol.body_edits import TRANSFER_PARAMS, Fields, fields_of
from proxy.protocol.errors import RequestError
from proxy.protocol.routes import Api, Route

# A decoder has no logits for the prompt, and each beam would pull it again.
_NEED_ONE_BACKEND = ("echo", "prompt_logprobs", "use_beam_search")
# A split body is edited on the event loop.
_MAX_SPLIT_BYTES = 8 << 20
_FOR_REMOTE_DECODE = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]),
}


def can_split(route: Route, body: dict[str, Any], size_bytes: int) -> bool:
    return (
        route.generates
        and route.api is Api.OPENAI
        and size_bytes <= _MAX_SPLIT_BYTES
        and (
            body.keys().isdisjoint(_NEED_ONE_BACKEND)
            or all(body.get(name) is None or body[name] is False for name in _NEED_ONE_BACKEND)
        )
    )


class Handshake:
    """Makes the bodies of a disaggregated request, and leaves the client's other keys unchanged."""

    def __init__(self, body: bytes) -> None:
        self._fields = msgspec.json.decode(body, type=Fields)

    def prefill_body(self) -> bytes:
        return self._for_one_token(_FOR_REMOTE_DECODE)

    def decode_body(self, prefill_reply: bytearray) -> bytes | None:
        params = _params_in(prefill_reply)
        return msgspec.json.encode({**self._fields, TRANSFER_PARAMS: params}) if params else None

    def release_body(self, prefill_reply: bytearray) -> bytes | None:
        """The smallest request that makes a decoder pull the blocks, and so frees them."""
        params = _params_in(prefill_reply)
        return self._for_one_token(params) if params else None

    def _for_one_token(self, params: object) -> bytes:
        fields: dict[str, object] = {**self._fields, "stream": False, TRANSFER_PARAMS: params}
        fields |= {"max_tokens": 1, "min_tokens": 1}
        if "max_completion_tokens" in fields:
            fields["max_completion_tokens"] = 1
        fields.pop("stream_options", None)
        return msgspec.json.encode(fields)


def _params_in(reply: bytearray) -> msgspec.Raw | None:
    fields = fields_of(bytes(reply))
    params = None if isinstance(fields, RequestError) else fields.get(TRANSFER_PARAMS)
    return params if params and bytes(params).startswith(b"{") else None
