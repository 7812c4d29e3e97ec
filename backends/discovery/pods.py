"""Follows the ready pods that a selector matches, by listing them once and then watching."""

import asyncio
import contextlib
import logging
import random
from http import HTTPStatus

import httpx2
import yaml
from lightkube import ApiError, AsyncClient, KubeConfig
from lightkube.resources.core_v1 import Pod

from backends.discovery.found_hosts import FoundHosts, Host, of_one_family
from backends.discovery.settings import PodQuery

log = logging.getLogger("tokenlane.discovery")

# A dead connection looks like a quiet one, so each watch is restarted after this long.
WATCH_S = 60.0
RETRY_S = 1.0
_MAX_RETRY_S = 15.0
# A list is decoded on the event loop, one page at a time.
_PAGE_PODS = 100


async def follow_pods(query: PodQuery, findings: FoundHosts) -> None:
    retry_s = RETRY_S
    while True:
        try:
            # Made anew each time, so that a replaced kubeconfig or certificate is picked up.
            client = await asyncio.to_thread(_new_client, query)
            async with contextlib.aclosing(_Watch(client, query, findings)) as watch:
                await watch.run()
        except Exception as error:  # no error may end the watch, or the fleet would go stale
            retry_s = min(2 * retry_s, _MAX_RETRY_S) if findings.error else RETRY_S
            if isinstance(error, httpx2.HTTPStatusError) and _status(error) == HTTPStatus.GONE:
                log.debug("the watch has expired, so the pods are listed again")
            else:
                findings.set_error(_describe(error))
        await asyncio.sleep(retry_s * random.uniform(0.5, 1))


def _new_client(query: PodQuery) -> AsyncClient:
    config = KubeConfig.from_file(query.kubeconfig) if query.kubeconfig else KubeConfig.from_env()
    return AsyncClient(config, namespace=query.namespace, trust_env=False)


class _Watch:
    def __init__(self, client: AsyncClient, query: PodQuery, findings: FoundHosts) -> None:
        self._client, self._query, self._findings = client, query, findings
        self._hosts: dict[str | None, Host | None] = {}
        """The hosts by pod UID. It holds None for a pod that must not be sent requests."""
        self._version: str | None = None

    async def run(self) -> None:
        """Lists the pods and then watches them, until an error is raised."""
        query = self._query
        pods = self._client.list(
            Pod, namespace=query.namespace, labels=dict(query.selector), chunk_size=_PAGE_PODS
        )
        async for pod in pods:
            self._note(pod)
        self._version = pods.resourceVersion
        self._publish()
        # An account may be allowed to list but not to watch, so the error is cleared only once a
        # watch has lasted.
        recovery = asyncio.get_running_loop().call_later(RETRY_S, self._findings.set_error, None)
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(WATCH_S):
                        await self._take_events()
        finally:
            recovery.cancel()

    async def aclose(self) -> None:
        await self._client.close()

    async def _take_events(self) -> None:
        query = self._query
        async for event, pod in self._client.watch(
            Pod,
            namespace=query.namespace,
            labels=dict(query.selector),
            resource_version=self._version,
        ):
            self._note(pod, is_gone=event == "DELETED")
            self._publish()

    def _note(self, pod: Pod, *, is_gone: bool = False) -> None:
        assert pod.metadata
        self._version = pod.metadata.resourceVersion
        if is_gone:
            self._hosts.pop(pod.metadata.uid, None)
        else:
            self._hosts[pod.metadata.uid] = _host_of(pod, self._query.prefer_ipv6)

    def _publish(self) -> None:
        self._findings.set_hosts(host for host in self._hosts.values() if host)


def _host_of(pod: Pod, prefer_ipv6: bool) -> Host | None:
    """The pod's host, or None if it cannot serve. A terminating pod may still say it is ready."""
    metadata, status = pod.metadata, pod.status
    if not (metadata and status and status.podIPs) or metadata.deletionTimestamp:
        return None
    is_ready = any(
        each.type == "Ready" and each.status == "True" for each in status.conditions or ()
    )
    if not is_ready or status.phase != "Running":
        return None
    ips = of_one_family((each.ip for each in status.podIPs), prefer_ipv6)
    return Host(ips[0], metadata.name or "", metadata.labels or {})


def _status(error: httpx2.HTTPStatusError) -> int | None:
    """The error's HTTP status. An error event of a watch has no response of its own."""
    return error.status.code if isinstance(error, ApiError) else error.response.status_code


def _describe(error: Exception) -> str:
    """A message for the error, with no credential. It is stable, since each change is logged."""
    if isinstance(error, httpx2.HTTPStatusError):
        status = _status(error)
        message = f"the API server gave HTTP {status}"
        if isinstance(error, ApiError):
            message += f" ({error.status.message})"
        if status == HTTPStatus.FORBIDDEN:
            message += "; the proxy's account needs the rights to list and watch pods"
        return message
    if isinstance(error, httpx2.ConnectError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"the API server is not trusted: {error}"
    if isinstance(error, httpx2.TransportError):
        return "the API server does not answer"
    if isinstance(error, yaml.YAMLError):
        return "the kubeconfig is not valid YAML"
    return f"cannot watch pods: {type(error).__name__}: {error}"
