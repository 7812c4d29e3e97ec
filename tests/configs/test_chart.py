"""What needs no cluster. tests/backends/discovery has the chart against an API server."""

import pytest

from tests.support.commands import run
from tests.support.kubernetes import helm, only, render_chart


@pytest.fixture(scope="module")
def chart():
    return render_chart()


def pod_of(chart):
    return only("Deployment", chart)["spec"]["template"]


def test_it_passes_the_lint():
    result = helm("lint", "--strict")
    assert result.returncode == 0, result.stdout


def test_its_config_passes_the_check(chart, tmp_path):
    ((name, content),) = only("ConfigMap", chart)["data"].items()
    (tmp_path / name).write_text(content)
    result = run("check", tmp_path / name)
    assert result.exit_code == 0 and "app=vllm" in result.output


def test_a_new_config_reaches_the_pods_without_replacing_them(chart):
    (container,) = pod_of(chart)["spec"]["containers"]
    (mount,) = (each for each in container["volumeMounts"] if each["name"] == "config")
    assert "subPath" not in mount
    assert f"--config={mount['mountPath']}/tokenlane.yaml" in container["args"]
    assert pod_of(render_chart(config={"routing": {"policy": "round_robin"}})) == pod_of(chart)
    assert pod_of(render_chart(config={"listen": {"host": "::"}})) != pod_of(chart)


def test_workers_need_redis_which_takes_a_restart(chart):
    assert "needs config.redis" in helm("template", values={"workers": 2}).stderr
    pod = pod_of(render_chart(workers=2, config={"redis": {"url": "redis://redis:6379"}}))
    assert "--workers=2" in pod["spec"]["containers"][0]["args"]
    assert pod["metadata"] != pod_of(chart)["metadata"]


def test_a_pod_is_given_longer_than_its_drain():
    chart = render_chart(config={"timeouts": {"drain_delay_s": 2.5, "drain_s": 1800}})
    assert pod_of(chart)["spec"]["terminationGracePeriodSeconds"] == 1818


@pytest.mark.parametrize("values", [{"replica": 3}, {"config": {"timeouts": {"drain_s": "${S}"}}}])
def test_values_that_it_would_misread_are_refused(values):
    result = helm("template", values=values)
    assert result.returncode and "schema" in result.stderr


@pytest.mark.parametrize(
    ("namespaces", "roles"),
    [
        ([], []),
        ([None, "serving", "gpus"], [("Role", "gpus"), ("Role", "serving")]),
        (["gpus", "*"], [("ClusterRole", None)]),
    ],
)
def test_it_grants_only_what_discovery_needs(namespaces, roles):
    sources = [{"selector": {"app": "vllm"}, "namespace": each} for each in namespaces]
    chart = render_chart("serving", config={"discovery": {"kubernetes": sources}})
    granted = [each for each in chart if "rules" in each]
    assert sorted((each["kind"], each["metadata"].get("namespace")) for each in granted) == roles
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    assert all(each["rules"] == [rule] for each in granted)
    assert pod_of(chart)["spec"]["automountServiceAccountToken"] == bool(roles)


def test_it_has_several_replicas_by_default_only_if_they_share_their_limits(chart):
    shared = render_chart(config={"redis": {"url": "redis://redis:6379"}})
    charts = chart, shared, render_chart(replicas=3), render_chart(replicas=0)
    assert [only("Deployment", each)["spec"]["replicas"] for each in charts] == [1, 2, 3, 0]
