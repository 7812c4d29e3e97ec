import pytest

from tests.support.redis_server import RedisServer
from tests.support.waiting import eventually


class Replicas:
    """Proxies in this process that share one Redis."""

    def __init__(self, lab, redis):
        self.lab, self.redis = lab, redis

    async def start(self, count, servers, redis=None, **sections):
        redis = {"url": self.redis.url, "timeout_s": 5, "lease_s": 15} | (redis or {})
        proxies = [await self.lab.proxy(servers, redis=redis, **sections) for _ in range(count)]
        await self.connected(proxies)
        return proxies

    async def connected(self, proxies):
        replicas = [proxy.service.replica for proxy in proxies]
        await eventually(
            lambda: all(
                each.link.is_connected and each.num_replicas >= len(proxies) for each in replicas
            )
        )


@pytest.fixture
async def replicas(lab):
    return Replicas(lab, await lab.start(RedisServer(lab.folder)))
