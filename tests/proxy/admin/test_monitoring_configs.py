import asyncio
import json
import re
import subprocess
from pathlib import Path

import yaml
from aiohttp import web

from tests.support.waiting import program
from tests.support.wire import fixture

CONFIGS = Path(__file__).parents[3] / "configs"


async def test_the_alerts_and_the_grafana_dashboard_use_metrics_that_exist(lab):
    server = await lab.server()

    async def metrics(call):
        return web.Response(body=fixture("vllm_metrics.txt"))

    server.pages["/metrics"] = metrics
    absent_redis = {"url": f"unix://{lab.folder}/absent.sock"}
    proxy = await lab.proxy([server], health={"metrics_interval_s": 0.01}, redis=absent_redis)
    await proxy.metric_reaches("backend_reporting", 1)
    page = (await proxy.get("/metrics")).body.decode()
    families = re.findall(r"# TYPE (\w+) (\w+)", page)
    exported = {name + "_bucket" * (kind == "histogram") for name, kind in families}

    panels = json.loads((CONFIGS / "grafana.json").read_text())["panels"]
    queries = [t["expr"].replace("$__rate_interval", "5m") for p in panels for t in p["targets"]]
    rules = [{"record": f"panel:{n}", "expr": query} for n, query in enumerate(queries)]
    as_rules, alerts = lab.folder / "panels.yaml", CONFIGS / "alerts.yaml"
    as_rules.write_text(yaml.dump({"groups": [{"name": "panels", "rules": rules}]}))
    used = set(re.findall(r"tokenlane_\w+", as_rules.read_text() + alerts.read_text()))
    assert len(used) > 15 and not used - exported
    command = [program("promtool"), "check", "rules", alerts, as_rules]
    await asyncio.to_thread(subprocess.run, command, check=True)
