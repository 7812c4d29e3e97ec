"""Finds a backend's KV event publishers. A backend may name only endpoints on its own host."""

import asyncio

import msgspec

from backends.adapters import MAX_RANKS, VLLM
from backends.address import is_loopback
from backends.endpoint import Endpoint
from backends.server_info import KvPublishers, read_server_info
from backends.settings import TCP_ENDPOINT, KvEventSource

_WILDCARDS = ("*", "0.0.0.0", "[::]")


class _Publisher(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None


async def ask_for_sources(endpoint: Endpoint) -> tuple[KvEventSource, ...]:
    """The publishers in the order of their ranks. Raises one of `CALL_ERRORS`."""
    status, reply = await endpoint.call("/kv_event_sources")
    if status == 200:
        return await read_sources(reply, endpoint.address.host)
    may_be_sglang = status == 404 and endpoint.adapter is not VLLM
    if may_be_sglang and (described := (await read_server_info(endpoint)).kv_events):
        return await _checked(_by_port(described), endpoint.address.host)
    raise ValueError(f"/kv_event_sources gave HTTP {status}; list the endpoints in kv_events")


async def read_sources(reply: bytes, host: str) -> tuple[KvEventSource, ...]:
    """Parses the reply to `/kv_event_sources`.

    Raises ValueError, or OSError if `host` cannot be resolved.
    """
    publishers = msgspec.json.decode(reply, type=dict[int, _Publisher])
    if not publishers:
        raise ValueError("it lists no publisher; see vLLM's --kv-events-config")
    if len(publishers) > MAX_RANKS:
        raise ValueError(f"it lists over {MAX_RANKS} publishers")
    return await _checked([publishers[rank] for rank in sorted(publishers)], host)


def _by_port(described: KvPublishers) -> list[_Publisher]:
    host = "*" if described.endpoint_host == "::" else described.endpoint_host
    port, replay_port = described.endpoint_port_base, described.replay_endpoint_port_base
    return [
        _Publisher(
            f"tcp://{host}:{port + rank}",
            f"tcp://{host}:{replay_port + rank}" if replay_port else None,
        )
        for rank in range(described.dp_size)
    ]


async def _checked(publishers: list[_Publisher], host: str) -> tuple[KvEventSource, ...]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None)
    addresses = {str(address[0]) for *_, address in found}

    def checked(endpoint: str) -> str:
        if tcp := TCP_ENDPOINT.fullmatch(endpoint):
            if tcp[1] in _WILDCARDS or tcp[1].strip("[]") in (host, *addresses):
                return endpoint
        elif endpoint.startswith("ipc://") and all(map(is_loopback, addresses)):
            return endpoint
        raise ValueError(f"{endpoint[:100]!r} is not on its host; list it in kv_events to allow it")

    sources = tuple(
        KvEventSource(
            checked(each.endpoint), each.replay_endpoint and checked(each.replay_endpoint)
        )
        for each in publishers
    )
    if len({source.endpoint for source in sources}) < len(sources):
        raise ValueError("its ranks share an endpoint; list their own in kv_events")
    return sources


def on_host(source: KvEventSource, host: str) -> KvEventSource:
    """The source, with the backend's host in place of each wildcard that the proxy connects to."""

    def placed(endpoint: str) -> str:
        if (tcp := TCP_ENDPOINT.fullmatch(endpoint)) and tcp[1] in _WILDCARDS:
            return f"tcp://[{host}]:{tcp[2]}" if ":" in host else f"tcp://{host}:{tcp[2]}"
        return endpoint

    endpoint = source.endpoint if source.bind else placed(source.endpoint)
    replay_endpoint = source.replay_endpoint and placed(source.replay_endpoint)
    return KvEventSource(endpoint, replay_endpoint, source.bind)
