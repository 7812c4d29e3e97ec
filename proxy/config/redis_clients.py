"""Makes redis-py clients from the settings. A client connects at its first command."""

from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import Redis, Sentinel
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from proxy.config.schema import RedisSettings


def new_clients(settings: RedisSettings) -> list[Redis]:
    """The client to use, followed by those of its Sentinels, which must be closed too."""
    # A retry would only delay the fallback to local state.
    common: dict[str, Any] = {
        "socket_timeout": settings.timeout_s,
        "socket_connect_timeout": settings.timeout_s,
        "retry": Retry(NoBackoff(), 0),
    }
    if settings.sentinel is None:
        return [Redis.from_url(settings.url, password=settings.password, **common)]
    options: dict[str, Any] = {"password": settings.password, **parse_url(settings.url)}
    options.pop("port", None)
    del options["host"]
    options["ssl"] = bool(options.pop("connection_class", None))
    tls = {name: value for name, value in options.items() if name.startswith("ssl")}
    addresses = [urlsplit(f"//{address}") for address in settings.sentinel.addresses]
    sentinel = Sentinel(
        [(each.hostname or "", each.port or 0) for each in addresses],
        sentinel_kwargs={"password": settings.sentinel.password, **tls, **common},
    )
    # The URL's host names the service, and `parse_url` has lower-cased it.
    service = urlsplit(settings.url).netloc.rpartition("@")[2].partition(":")[0]
    return [sentinel.master_for(service, **options, **common), *sentinel.sentinels]


def check_url(settings: RedisSettings) -> None:
    """Raises ValueError for an unusable URL. No message repeats it, as it may hold a password."""
    scheme = settings.url.partition("://")[0]
    if scheme not in ("redis", "rediss", "unix") or (scheme == "unix" and settings.sentinel):
        raise ValueError("it must start with redis://, rediss:// or, without Sentinel, unix://")
    try:
        if not {"host", "path"} & parse_url(settings.url).keys():
            raise ValueError
        new_clients(settings)[0].connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except ValueError:
        raise ValueError("its host, its port or an option's value is malformed") from None
    except TypeError:
        raise ValueError("it has an option that redis-py does not know") from None
