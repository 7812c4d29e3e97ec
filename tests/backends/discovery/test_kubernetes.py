"""Pod discovery and the Helm chart, against one real API server."""

import asyncio
import logging
import shutil
from functools import partial

import pytest
import yaml
from lightkube import KubeConfig

from backends.discovery import pods as pod_discovery
from backends.discovery.sources import SourceStatus
from tests.backends.discovery.hosts import (
    error_of,
    fleet_becomes,
    fleet_of,
    gets_requests,
    servers_at,
    steady_load,
)
from tests.support.kubernetes import Cluster, Pods, only, render_chart
from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import gated, words
from tests.support.waiting import eventually


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def pods(cluster):
    return Pods(cluster)


@pytest.fixture(autouse=True)
def service_account(monkeypatch, tmp_path):
    """The folder that stands for a pod's own. No test can reach a cluster of the machine's."""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setattr(KubeConfig, "from_env", partial(KubeConfig.from_env, tmp_path))
    return tmp_path


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(pod_discovery, "RETRY_S", 0.05)
    monkeypatch.setattr(pod_discovery, "_MAX_RETRY_S", 0.2)


@pytest.fixture
def watch(lab, cluster, pods):
    """Starts a proxy for the pods at a server's port."""
    kubeconfig = cluster.kubeconfig(lab.folder / "kubeconfig", pods.namespace)

    def start(server, *more_sources, **keys):
        source = {"selector": {"app": "vllm"}, "url": f"http://pod:{server.port}"}
        source["kubeconfig"] = kubeconfig
        discovery = {"kubernetes": [source | each for each in (keys, *more_sources)]}
        routing = {"policy": "round_robin"}
        return lab.proxy([], discovery=discovery, routing=routing, health=QUICK_HEALTH)

    return start


async def test_pods_come_and_go_with_no_failed_request(lab, pods, watch):
    a, b, c = await servers_at(lab, 3)
    pods.run("a", a.ip)
    pods.run("other", c.ip, app="other")
    pods.create("pending")
    proxy = await watch(a)
    await fleet_becomes(proxy, a)
    async with steady_load(proxy):
        pods.run("b", b.ip)
        await gets_requests(b)
        pods.set_ready("a", False)
        await fleet_becomes(proxy, b)
        pods.set_ready("a", True)
        await fleet_becomes(proxy, a, b)
        pods.set_labels("other", app="vllm")
        await gets_requests(c)
        assert set(fleet_of(proxy)) == {"a", "b", "other"}
        pods.set_labels("other", app="other")
        pods.set_status("a", phase="Failed")
        await fleet_becomes(proxy, b)
        pods.delete("b")  # the last one, before its successor is there
        await eventually(lambda: not fleet_of(proxy))
        pods.run("c", c.ip)
        await gets_requests(c)
    assert proxy.service.discovery.status == [SourceStatus("app=vllm", 1, None)]


async def test_a_terminating_pod_takes_no_more_and_its_stream_finishes(lab, pods, watch):
    old, new = await servers_at(lab, 2)
    old.script = gated(gate := asyncio.Event())
    pods.run("old", old.ip)
    proxy = await watch(old)
    await fleet_becomes(proxy, old)
    stream = proxy.start()
    await eventually(lambda: old.calls)
    old.script = words()
    pods.run("new", new.ip)
    terminating = pods.delete("old", grace_s=600)
    assert terminating["status"]["conditions"][0]["status"] == "True"
    await fleet_becomes(proxy, new)
    assert {(await proxy.ask()).backend for _ in range(4)} == {"new"}
    gate.set()
    assert (await stream).is_ok and stream.result().backend == "old"


async def test_a_pods_labels_give_its_role_and_its_labels(lab, pods, watch, monkeypatch):
    monkeypatch.setattr(pod_discovery, "_PAGE_PODS", 2)
    a, b, c = await servers_at(lab, 3)
    pods.run("a", "::1", a.ip, gpu="big", zone="pods", **{"tokenlane/role": "prefill"})
    pods.run("b", b.ip, app="sglang")
    pods.run("c", c.ip, **{"tokenlane/role": "encode"})
    selector = {"app": ["vllm", "sglang"]}
    proxy = await watch(a, name="gpu", selector=selector, role="decode", labels={"zone": "east"})
    await fleet_becomes(proxy, a, b)
    fleet = fleet_of(proxy)
    assert (fleet["gpu-a"].backend.role, fleet["gpu-b"].backend.role) == ("prefill", "decode")
    assert fleet["gpu-a"].backend.labels.items() >= {"gpu": "big", "zone": "east"}.items()
    assert await error_of(proxy, "c is left out, as its role `encode`")
    pods.set_labels("c", **{"tokenlane/role": "both"})
    await fleet_becomes(proxy, a, b, c)
    assert proxy.service.discovery.status == [SourceStatus("gpu", 3, None)]


async def test_pods_of_one_name_in_two_namespaces_are_told_apart(lab, cluster, pods, watch):
    (a, b), others = await servers_at(lab, 2), Pods(cluster)
    pods.run("twin", a.ip, app="twins")
    others.run("twin", b.ip, app="twins")
    proxy = await watch(a, selector={"app": "twins"}, namespace="*")
    await fleet_becomes(proxy, a, b)
    assert len(fleet_of(proxy)) == 2


async def test_an_expired_watch_is_no_error(lab, cluster, pods, watch, monkeypatch, caplog):
    monkeypatch.setattr(pod_discovery, "WATCH_S", 0.2)
    caplog.set_level(logging.DEBUG, "tokenlane.discovery")
    a, b = await servers_at(lab, 2)
    pods.run("a", a.ip)
    proxy = await watch(a)
    await fleet_becomes(proxy, a)
    async with steady_load(proxy):
        cluster.forget_history()
        await eventually(lambda: "the watch has expired" in caplog.text)
        pods.run("b", b.ip)
        pods.delete("a")
        await fleet_becomes(proxy, b)
    assert "discovery of" not in caplog.text


async def test_the_fleet_outlasts_the_api_server(lab, cluster, pods, watch, caplog):
    a, b = await servers_at(lab, 2)
    pods.run("a", a.ip)
    proxy = await watch(a)
    await fleet_becomes(proxy, a)
    async with steady_load(proxy):
        cluster.kill("kube-apiserver")
        try:
            error = await error_of(proxy, "does not answer")
            assert proxy.service.discovery.status == [SourceStatus("app=vllm", 1, error)]
            await gets_requests(a)
        finally:
            await asyncio.to_thread(cluster.start_api_server)
        pods.run("b", b.ip)
        pods.delete("a")
        await fleet_becomes(proxy, b)
    await eventually(lambda: "works again" in caplog.text)
    assert caplog.text.count("does not answer") == 1


async def test_the_charts_rights_are_needed_and_enough(
    lab, cluster, pods, service_account, monkeypatch, caplog
):
    monkeypatch.setattr(pod_discovery, "RETRY_S", 0.5)
    a, b = await servers_at(lab, 2)
    pods.run("a", a.ip)
    source = {"selector": {"app": "vllm"}, "url": f"http://pod:{a.port}"}
    chart = render_chart(pods.namespace, config={"discovery": {"kubernetes": [source]}})
    cluster.apply(account := only("ServiceAccount", chart))
    (service_account / "token").write_text("expired")
    (service_account / "namespace").write_text(pods.namespace)
    shutil.copy(cluster.ca_file, service_account / "ca.crt")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    config = yaml.safe_load(only("ConfigMap", chart)["data"]["tokenlane.yaml"])
    proxy = await lab.proxy([], discovery=config["discovery"])

    assert await error_of(proxy, "HTTP 401")
    (service_account / "token").write_text(token := cluster.token_of(account))
    error = await error_of(proxy, "needs the rights to list and watch pods")
    assert account["metadata"]["name"] in error and pods.namespace in error

    role = only("Role", chart)
    cluster.apply(role | {"rules": [role["rules"][0] | {"verbs": ["list"]}]})
    cluster.apply(only("RoleBinding", chart))
    await fleet_becomes(proxy, a)
    assert await error_of(proxy, "HTTP 403; the proxy's account needs")

    cluster.apply(role)
    await eventually(lambda: "works again" in caplog.text)
    pods.run("b", b.ip)
    await fleet_becomes(proxy, a, b)
    assert (await proxy.ask()).is_ok and token not in caplog.text


@pytest.mark.parametrize(
    ("kubeconfig", "message"),
    [("token: 'MARKER\nusers: [", "not valid YAML"), (None, "absent not found")],
)
async def test_with_no_usable_kubeconfig_it_says_so(lab, kubeconfig, message, caplog):
    source = {"selector": {"app": "vllm"}, "api_key": "MARKER"}
    if kubeconfig:
        (lab.folder / "broken").write_text(kubeconfig)
        source["kubeconfig"] = "broken"
    proxy = await lab.proxy([], discovery={"kubernetes": [source]})
    assert await error_of(proxy, message)
    assert "MARKER" not in caplog.text + (await proxy.get("/admin/config")).body.decode()


def test_the_chart_passes_strict_validation_and_the_restricted_pod_standard(cluster):
    labels = {"pod-security.kubernetes.io/warn": "restricted"}
    namespace = cluster.new_namespace(**labels)["metadata"]["name"]
    everything = {
        "config": {
            "listen": {"port": 8443, "tls_cert_file": "/etc/tokenlane-files/tls.pem"},
            "discovery": {"kubernetes": [{"selector": {"app": "vllm"}, "namespace": "*"}]},
        },
        "envSecret": "keys",
        "filesSecret": "certificates",
        "imagePullSecrets": [{"name": "registry"}],
        "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
        "maxUnavailable": "25%",
        "podAnnotations": {"a": "b"},
        "podLabels": {"a": "b"},
        "nodeSelector": {"a": "b"},
        "tolerations": [{"key": "a", "operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
    }
    for values in {}, everything:
        for manifest in (chart := render_chart(namespace, **values)):
            cluster.apply(manifest, dryRun="All")
    deployment = only("Deployment", chart)
    deployment["spec"]["replica"] = 1
    with pytest.raises(AssertionError, match=r"spec\.replica"):
        cluster.apply(deployment, dryRun="All")
