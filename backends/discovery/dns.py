"""Finds backends by resolving a DNS name at an interval."""

import asyncio
import socket

from backends.discovery.found_hosts import FoundHosts, Host, of_one_family
from backends.discovery.settings import DnsQuery

_LOOKUP_TIMEOUT_S = 10.0


async def follow_name(query: DnsQuery, findings: FoundHosts) -> None:
    while True:
        try:
            async with asyncio.timeout(_LOOKUP_TIMEOUT_S):
                ips = await resolve(query.host)
        except TimeoutError:
            findings.set_error(f"cannot resolve {query.host}: no answer in time")
        except (OSError, UnicodeError) as error:
            findings.set_error(f"cannot resolve {query.host}: {error}")
        else:
            findings.set_hosts(Host(ip) for ip in of_one_family(ips, query.prefer_ipv6))
            findings.set_error(None)
        await asyncio.sleep(query.interval_s)


async def resolve(host: str) -> list[str]:
    records = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in records]
