"""Reads SGLang's description of its own set-up, at /server_info."""

import logging
import re
from typing import Annotated

import msgspec

from backends.adapters import MAX_RANKS
from backends.endpoint import Endpoint

_NumRanks = Annotated[int, msgspec.Meta(ge=1, le=MAX_RANKS)]
_Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
_FIRST_VERSION_TO_SALT_MESSAGES = (1, 0, 1)


class KvPublishers(msgspec.Struct):
    """SGLang's KV event publishers. Each rank uses the base port plus its number."""

    endpoint_host: str
    endpoint_port_base: _Port
    dp_size: _NumRanks = 1
    replay_endpoint_port_base: _Port | None = None


class ServerInfo(msgspec.Struct):
    version: str = ""
    dp_size: _NumRanks = 1
    attn_dp_size: _NumRanks | None = None
    enable_cache_report: bool = True
    stream_response_default_include_usage: bool = False
    kv_events: KvPublishers | None = None

    @property
    def num_ranks(self) -> int:
        return max(self.dp_size, self.attn_dp_size or 1)

    @property
    def salts_messages(self) -> bool:
        """Whether /v1/messages is known to honour `cache_salt`."""
        numbers = tuple(int(part) for part in re.findall(r"[0-9]{1,9}", self.version)[:3])
        return numbers >= _FIRST_VERSION_TO_SALT_MESSAGES


async def read_server_info(endpoint: Endpoint) -> ServerInfo:
    """Reads the info, or the defaults if the server has none. Raises one of `CALL_ERRORS`."""
    status, reply = await endpoint.call("/server_info")
    if status >= 500:
        raise ValueError(f"/server_info gave HTTP {status}")
    return msgspec.json.decode(reply, type=ServerInfo) if status == 200 else ServerInfo()


def log_limits(endpoint: Endpoint, info: ServerInfo, needs_cache_salt: bool) -> None:
    """Logs the proxy's features that this server's set-up does not support."""
    uncounted = "reports no cached tokens; start it with --enable-cache-report"
    endpoint.log_change("cache report", "" if info.enable_cache_report else uncounted)
    unsalted = "may ignore cache_salt on /v1/messages, so tenants share its cache on that route"
    is_shared = needs_cache_salt and not info.salts_messages
    endpoint.log_change("cache salt", unsalted if is_shared else "", logging.WARNING)
