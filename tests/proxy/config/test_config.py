"""Reading a config file, and saying what is wrong with one."""

import re
from pathlib import Path

import pytest
from msgspec import inspect

from policies.builtin import BUILT_IN
from policies.scheduler.rules import QueueLimits
from proxy.config.reader import ConfigError, parse_yaml
from proxy.config.schema import Config
from proxy.config.setup import Source

ROOT = Path(__file__).parents[3]
BACKENDS = "backends:\n  - url: http://127.0.0.1:1\n"
CLEAN = BACKENDS + "classes:\n  - {name: chat, ttft_ms: 500}\nqueue: {max_waiting: 10000}\n"


def load(content, **flags):
    return Source(**flags).load(content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n# café\n" + CLEAN.rstrip(),
        CLEAN + "admission:\n#  - {policy: kv_pressure}\nrouting:\n",
        CLEAN.replace("10000", "10_000").replace("500", '"500"'),
        CLEAN.replace("500", "0500"),
        CLEAN.replace("ttft_ms: 500", "<<: {ttft_ms: 500}"),
    ],
    ids=["bom", "utf-16", "crlf", "comment", "emptied sections", "numbers", "zeros", "merged"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(content):
    assert load(content).config == load(CLEAN).config


def test_a_key_that_looks_like_another_type_stays_as_it_was_written():
    [backend] = load(BACKENDS + "    labels: {on: a, no: b, 1.10: c}").config.backends
    assert backend.labels == {"on": "a", "no": "b", "1.10": "c"}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("routng: {}", "unknown key `routng`; did you mean `routing`?"),
        ("routng:", "unknown key `routng`; did you mean `routing`?"),
        ("    apikey: x", "backends[0]: unknown key `apikey`; did you mean `api_key`?"),
        (
            "classes: [{name: a, ttft: 5}]",
            "classes[0]: unknown key `ttft`; did you mean `ttft_ms`?",
        ),
        ("queue: {max_wait: 5}", "queue: unknown key `max_wait`; did you mean `max_wait_s`?"),
        ("routing: {policy: round-robin}", "routing.policy: unknown policy `round-robin`; did you"),
        (
            "routing: {policy: session, heder: x}",
            "routing: unknown key `heder`; did you mean `header`",
        ),
        ("queue:\n  policy:\xa0fifo\n  max_waiting: 9", "line 4 has a no-break space"),
        ("routing: round_robin", "routing: expected a mapping, got text"),
        ("admission: [{limit: 3}]", "admission[0]: needs the key `policy`"),
        ("admission: [{policy: concurrency}]", "admission[0]: set at least one of limit"),
        ("admission: [{policy: concurrency, limit: 0}]", "admission[0].limit: expected `int` >= 1"),
        ("admission: [{policy: concurrency, per_class: {chta: 1}}]", "unknown class `chta`"),
        ("timeouts: {idle_s: 30s}", "timeouts.idle_s: expected `float`, got text"),
        ("classes: [{priority: 1}]", "classes[0]: missing the key `name`"),
        ("classes: [{name: a b}]", "classes[0].name: expected letters, digits"),
        ("classes: [{name: a}, {name: a}]", "classes: the name a is given 2 times"),
        ("classes: [{name: a, routes: [/v1/embedings]}]", "did you mean `/v1/embeddings`?"),
        ("classes: [{name: a, backend_labels: {x: y}}]", "no backend has these labels"),
        ("classes: [{name: a, min_prompt_tokens: 9, max_prompt_tokens: 1}]", "nothing can match"),
        ("  - url: http://127.0.0.1:1/v1/", "the url http://127.0.0.1:1 is given 2 times"),
        ("  - url: 127.0.0.1:2", "backends[1]: the url must start with http://"),
        (
            "    api_key: ${NOT_SET_HERE}",
            "backends[0].api_key: the variable NOT_SET_HERE is not set",
        ),
        ("    ca_file: absent.pem", "backends[0].ca_file: absent.pem: No such file"),
        ("extra_routes: [/v1/audio]", "extra_routes[0]: expected a method and a path"),
        ("backends: []", "line 3: the key `backends` is given twice"),
        ("routing:\n\tpolicy: fifo", "line 4: not valid YAML"),
        ("listen: {host: 0.0.0.0}\nextra_routes: &a [*a]", "an anchor refers to itself"),
    ],
)
def test_an_error_names_the_place_and_the_cause(more, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(BACKENDS + more)


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "empty"), ("# soon\n", "empty"), ("- a", "mapping"), ("{}", "pass --backend")],
)
def test_a_file_with_nothing_to_serve_is_refused(content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


@pytest.mark.parametrize(
    "content",
    [
        "backends: [{url: 'http://user:MARKER@host'}]",
        "backends: [{url: 'http://host:MARKER'}]",
        "backends: [{url: 'http://host', api_key: 'MARKER}]",
        'backends: [{url: "http://host", api_key: "MARKER\\nx"}]',
        "backends: [{url: 'http://host', api_key: [MARKER]}]",
    ],
)
def test_an_error_never_repeats_a_secret(content):
    with pytest.raises(ConfigError) as caught:
        load(content)
    assert "MARKER" not in str(caught.value)


def test_variables_fill_in_text_and_numbers(monkeypatch):
    monkeypatch.setenv("TEST_KEY", "a: #b")
    monkeypatch.setenv("TEST_PORT", "9000")
    config = load(BACKENDS + "    api_key: ${TEST_KEY}\nlisten:\n  port: ${TEST_PORT}").config
    assert (config.backends[0].api_key, config.listen.port) == ("a: #b", 9000)


def test_flags_win_over_the_file():
    content = BACKENDS + "listen: {host: localhost, port: 1}"
    config = load(content, backend_urls=("http://127.0.0.1:2",), port=0).config
    assert [backend.url for backend in config.backends] == ["http://127.0.0.1:2"]
    assert (config.listen.host, config.listen.port) == ("localhost", 0)


def test_a_backend_key_is_not_lent_to_the_network_by_accident():
    content = BACKENDS + "    api_key: k\n"
    assert load(content, host="::1").config.backends[0].api_key == "k"
    with pytest.raises(ConfigError, match="allow_anonymous"):
        load(content, host="0.0.0.0")
    assert load(content + "allow_anonymous: true", host="0.0.0.0").config.allow_anonymous


def keys_of(kind):
    if isinstance(kind, inspect.StructType):
        for field in kind.fields:
            yield field.name
            yield from keys_of(field.type)
    elif isinstance(kind, inspect.CollectionType):
        yield from keys_of(kind.item_type)
    elif isinstance(kind, inspect.UnionType):
        for each in kind.types:
            yield from keys_of(each)
    elif isinstance(kind, inspect.Metadata):
        yield from keys_of(kind.type)
    elif isinstance(kind, inspect.DictType):
        yield from keys_of(kind.value_type)


def undocumented(page, structs, names=()):
    keys = {key for struct in structs for key in keys_of(inspect.type_info(struct))}
    manual = (ROOT / "docs" / page).read_text()
    return {name for name in {*keys, *names} if f"`{name}`" not in manual}


def test_the_manual_names_every_key_and_every_policy():
    policies = {name: policy for kind in BUILT_IN.values() for name, policy in kind.items()}
    assert not undocumented("configuration.md", [Config, QueueLimits])
    assert not undocumented("policies.md", policies.values(), policies)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${SET:-other}", "real"),
        ("${UNSET:-a:-b}", "a:-b"),
        ("x${EMPTY:-y}${UNSET:-}", "xy"),
        ("$${SET} $5", "${SET} $5"),
    ],
)
def test_a_variable_may_have_a_default(monkeypatch, written, value):
    monkeypatch.setenv("SET", "real")
    monkeypatch.setenv("EMPTY", "")
    assert parse_yaml(f"key: '{written}'".encode()) == {"key": value}


@pytest.mark.parametrize(
    "written", ["${A-b}", "${A:?b}", "${ A }", "${}", "${A", "${env:A}", "${A:-${B}}", "${file:}"]
)
def test_any_other_form_of_variable_is_refused(written):
    with pytest.raises(ConfigError, match=r"keys\[0\]: expected \$\{NAME\}"):
        parse_yaml(f"keys: ['{written}']".encode())
