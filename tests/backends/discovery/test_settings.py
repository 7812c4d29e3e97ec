import pytest

from backends.discovery.settings import DnsSource, PodSource
from backends.settings import BackendSettings
from proxy.config.reader import ConfigError
from proxy.config.setup import Source
from tests.support.commands import run

DNS = "discovery: {dns: [{url: 'http://engines.test:8000', %s}]}\n"
PODS = "discovery: {kubernetes: [{selector: {app: vllm, gpu: [big, small]}, %s}]}\n"


def load(content, **flags):
    return Source(**flags).load(content.encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("discovery: {dns: []}", "backends: there are none"),
        ("discovery: {dns: [{}]}", r"discovery.dns\[0\]: missing the key `url`"),
        (DNS % "interval: 1", "did you mean `interval_s`"),
        (DNS % "ca_file: absent.pem", r"discovery.dns\[0\].ca_file"),
        (PODS % "ca_file: absent.pem", r"discovery.kubernetes\[0\].ca_file"),
        (PODS % "kubeconfig: absent", r"discovery.kubernetes\[0\].kubeconfig"),
        (PODS % "kv_events: [{endpoint: 'tcp://one.test:5557'}]", "KV events of its own"),
        (DNS % "kv_events: [{endpoint: 'tcp://*:5557', bind: true}]", "KV events of its own"),
        (PODS % "api_key: ' '", "api_key is empty"),
        (PODS % "url: 'pod:8000'", "must start with http"),
        (PODS % "namespace: ../secrets", "expected the name of a namespace"),
        ("discovery: {kubernetes: [{}]}", "missing the key `selector`"),
        ("discovery: {kubernetes: [{selector: {}}]}", r"kubernetes\[0\].selector"),
        ("discovery: {kubernetes: [{selector: {'a=b': c}}]}", "not the name of a label"),
        ("discovery: {kubernetes: [{selector: {a: 'b,c'}}]}", "`a` needs a label's value"),
        ("discovery: {kubernetes: [{selector: {a: []}}]}", "`a` needs a label's value"),
        ("discovery: {dns: [{url: 'http://a.test'}, {url: 'http://a.test/v1'}]}", "given 2 times"),
    ],
)
def test_a_wrong_source_is_named(content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


@pytest.mark.parametrize("kind", [DnsSource, PodSource])
def test_a_source_takes_every_key_of_a_backend(kind):
    assert set(BackendSettings.__struct_fields__) < set(kind.__struct_fields__)


def test_kv_events_may_be_at_each_backends_own_address():
    (source,) = load(PODS % "kv_events: [{endpoint: 'tcp://*:5557'}]").config.discovery.sources
    assert source.kv_events[0].endpoint == "tcp://*:5557"


@pytest.mark.parametrize("content", [DNS % "api_key: k", PODS % "api_key: k"])
def test_a_sources_key_is_not_lent_to_the_network_by_accident(content):
    with pytest.raises(ConfigError, match="allow_anonymous"):
        load(content, host="0.0.0.0")
    assert load(content + "allow_anonymous: true", host="0.0.0.0").config.discovery.sources


@pytest.mark.parametrize(
    ("source", "wanted", "is_possible"),
    [
        (DNS % "labels: {gpu: big}", "gpu: big", True),
        (DNS % "", "gpu: big", False),
        (PODS % "", "gpu: big, zone: any", True),
        (PODS % "", "gpu: huge", False),
        (PODS % "labels: {zone: east}", "zone: west", False),
        (PODS % "labels: {gpu: huge}", "gpu: huge", True),
    ],
)
def test_a_class_may_ask_for_labels_that_a_source_could_find(source, wanted, is_possible):
    content = f"{source}classes: [{{name: some, backend_labels: {{{wanted}}}}}]"
    if is_possible:
        assert load(content).rules.classes[0].backend_labels
    else:
        with pytest.raises(ConfigError, match="no backend has these labels"):
            load(content)


def test_check_names_the_sources(tmp_path):
    (path := tmp_path / "config.yaml").write_text(PODS % "namespace: serving")
    result = run("check", path)
    assert result.exit_code == 0 and "serving/app=vllm,gpu=big|small" in result.output
    assert "--backend" not in result.output
