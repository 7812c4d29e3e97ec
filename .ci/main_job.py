"""What a user does with an install that has no extras. Run it in an empty folder."""

import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import Request, urlopen

TOKENLANE = str(Path(sys.executable).with_name("tokenlane"))
HANG_S = 120


def wait_for(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + HANG_S
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


@contextmanager
def running(name: str, *command: str, until: str) -> Iterator[str]:
    """Gives the server's log once it says `until`, and shows it on a failure."""
    log = Path(f"{name}.log")
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    try:
        wait_for(name, lambda: until in log.read_text() or process.poll() is not None)
        assert process.poll() is None, f"{name} has stopped"
        yield log.read_text()
    except BaseException:
        print(log.read_text(), file=sys.stderr)
        raise
    finally:
        process.terminate()
        process.wait(HANG_S)
    assert process.returncode == 0 and "Traceback" not in log.read_text(), log.read_text()


@contextmanager
def serving(command: str, *flags: str) -> Iterator[str]:
    with running(command, TOKENLANE, command, "--port=0", *flags, until="listening on") as log:
        yield re.findall(r"listening on (http://[\d.]+:\d+)", log)[0]


@contextmanager
def redis() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = "--bind", "127.0.0.1", "--port", str(port)
    with running("redis", "redis-server", *flags, until="Ready to accept"):
        yield f"redis://127.0.0.1:{port}"


def fetch(url: str, body: object = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(url, data, {"Content-Type": "application/json"}), timeout=HANG_S) as reply:
        return str(reply.read().decode())


def tokenlane(*arguments: str, status: int = 0) -> str:
    done = subprocess.run([TOKENLANE, *arguments], capture_output=True, text=True, timeout=HANG_S)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def check_a_stream(proxy: str) -> None:
    wait_for("the backend", lambda: "simulated" in fetch(f"{proxy}/v1/models"))
    chat = {"model": "simulated", "messages": [{"role": "user", "content": "Hello"}]}
    stream = fetch(f"{proxy}/v1/chat/completions", chat | {"stream": True, "max_tokens": 8})
    assert stream.count('"content"') >= 8 and stream.endswith("data: [DONE]\n\n"), stream


def check_a_batch(proxy: str) -> None:
    body = {"model": "simulated", "prompt": "Hello", "max_tokens": 4}
    line = {"custom_id": "one", "method": "POST", "url": "/v1/completions", "body": body}
    Path("in.jsonl").write_text(json.dumps(line))
    tokenlane("batch", "in.jsonl", proxy, "--out=out.jsonl")
    assert json.loads(Path("out.jsonl").read_text())["response"]["status_code"] == 200


def check_the_dashboard(proxy: str) -> None:
    """Follows the page's links, and the imports of its scripts."""
    urls = [f"{proxy}/ui"]
    for url in urls:
        links = re.findall(r'(?:src=|href=|from )"([\w./]+\.(?:js|css))"', fetch(url))
        urls += {urljoin(url, link) for link in links} - set(urls)
    assert {Path(url).suffix for url in urls[1:]} == {".js", ".css"}, urls


def check_serving() -> None:
    with redis() as redis_url, serving("engine", "--simulate") as engine:
        config = {
            "backends": [{"url": engine}],
            "redis": {"url": redis_url, "timeout_s": 10, "lease_s": 30},
            # Each of these runs a Lua script in Redis.
            "admission": [
                {"policy": "rate_limit", "requests_per_minute": 600},
                {"policy": "concurrency", "limit": 4},
            ],
        }
        Path("config.yaml").write_text(json.dumps(config))
        with serving("serve", "--config=config.yaml", "--records=served.jsonl") as proxy:
            wait_for("Redis", lambda: "tokenlane_redis_up 1" in fetch(f"{proxy}/metrics"))
            check_a_stream(proxy)
            check_a_batch(proxy)
            check_the_dashboard(proxy)
            assert "tokenlane_redis_up 1" in fetch(f"{proxy}/metrics")
    assert "simulated" in Path("served.jsonl").read_text()


def check_the_lab() -> None:
    tokenlane("simulate", "--requests=50", "--records=simulated.jsonl")
    tokenlane("report", "simulated.jsonl", "--html=report.html")
    assert "<svg" in Path("report.html").read_text()


def check_the_advice() -> None:
    for command in (["engine", "."], ["demo", "--model=."]):
        assert "`engine` extra" in tokenlane(*command, status=1)


if __name__ == "__main__":
    for check in (check_serving, check_the_lab, check_the_advice):
        check()
        print(f"{check.__name__} passed")
