"""A LiteLLM callback that tells Tokenlane a request's team, its session and its trace."""

import re
from typing import Any

from litellm.integrations.custom_logger import CustomLogger

_PASSED_ON = (
    *("traceparent", "tracestate", "x-session-id", "session-id", "thread-id"),
    *("x-claude-code-session-id", "x-claude-code-agent-id"),
)


class TokenlaneHeaders(CustomLogger):
    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: str
    ) -> dict[str, Any]:
        sent = data.get("proxy_server_request", {}).get("headers", {})
        headers = {name: sent[name] for name in _PASSED_ON if name in sent}
        if span := user_api_key_dict.parent_otel_span:  # LiteLLM traces too, so it is the parent
            own = span.get_span_context()
            headers["traceparent"] = (
                f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags:02x}"
            )
        if team := user_api_key_dict.team_alias or user_api_key_dict.team_id:
            headers["x-tokenlane-tenant"] = re.sub(r"[^A-Za-z0-9_.:@-]", "-", team)[:128]
        # A client can put headers in its body, and must not name its own tenant or priority so.
        for key in "headers", "extra_headers":
            given = data.get(key) or {}
            data[key] = {k: v for k, v in given.items() if not k.lower().startswith("x-tokenlane-")}
        data["extra_headers"] |= headers
        return data


callback = TokenlaneHeaders()
