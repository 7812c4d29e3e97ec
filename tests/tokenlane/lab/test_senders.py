import pytest

from tests.support.commands import run

CONFIG = """
backends:
  - {url: "http://127.0.0.1:1", models: [old]}
  - {url: "http://127.0.0.1:2", models: [new]}
models: [{name: chat, targets: [{model: old, weight: 3}, {model: new}]}]
tenants: [{name: product, keys: [p], priority: 1}, {name: batch, keys: [b]}]
"""


def simulate(folder, *senders):
    (config := folder / "c.yaml").write_text(CONFIG)
    flags = [each for sender in senders for each in ("--sender", sender)]
    return run("simulate", "--config", config, "--requests", 80, *flags)


def test_senders_divide_the_requests_and_get_rows_of_their_own(tmp_path):
    result = simulate(tmp_path, "tenant=product, model=chat", "tenant=batch,model=old,share=3")
    rows = {
        tuple(words[:2]): words[2]
        for words in map(str.split, result.output.splitlines())
        if words[2:]
    }
    assert (rows["tenant", "product"], rows["tenant", "batch"]) == ("20", "60")
    assert 0 < int(rows["model", "new"]) == 80 - int(rows["model", "old"]) < 20


@pytest.mark.parametrize(
    ("sender", "cause"),
    [("tenant=bach", "batch"), ("model=caht", "chat"), ("rate=3", "rate"), ("share=0", "share")],
)
def test_a_mistake_is_named(tmp_path, sender, cause):
    result = simulate(tmp_path, sender)
    assert result.exit_code and cause in result.output and "--sender" in result.output
