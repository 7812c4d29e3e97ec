import shutil
import subprocess
import tomllib
from importlib.metadata import requires
from pathlib import Path

import yaml
from packaging.requirements import Requirement

from tests.support.commands import run
from tests.support.waiting import program

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
SERVICES = yaml.safe_load((CONFIGS / "compose.yaml").read_text())["services"]


def mounts_of(service):
    pairs = (volume.split(":")[:2] for volume in service.get("volumes", ()))
    return {target: CONFIGS / source for source, target in pairs if source.startswith(".")}


def test_the_proxys_config_passes_the_check(monkeypatch):
    for name in SERVICES["proxy"]["environment"]:
        monkeypatch.setenv(name, "given")
    result = run("check", mounts_of(SERVICES["proxy"])["/etc/tokenlane"] / "tokenlane.yaml")
    assert result.exit_code == 0, result.output


def test_prometheus_takes_its_config_as_mounted(tmp_path):
    for target, source in mounts_of(SERVICES["prometheus"]).items():
        shutil.copy(source, tmp_path / Path(target).name)
    subprocess.run(
        [program("promtool"), "check", "config", tmp_path / "prometheus.yml"], check=True
    )


def test_every_port_is_on_loopback_and_every_mount_exists():
    for service in SERVICES.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        assert all(path.exists() for path in mounts_of(service).values())


def test_jaeger_alone_starts_without_a_profile():
    assert [name for name, service in SERVICES.items() if "profiles" not in service] == ["jaeger"]


def test_the_image_is_built_from_every_package():
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    kept = (ROOT / ".dockerignore").read_text().split()
    assert {f"!{name}" for name in build["targets"]["wheel"]["packages"]} <= set(kept)


def test_nothing_that_the_proxys_image_installs_needs_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted, found = project["dependencies"] + project["optional-dependencies"]["grpc"], set()
    for needed in map(Requirement, wanted):
        if needed.name not in found and (not needed.marker or needed.marker.evaluate()):
            found.add(needed.name)
            wanted += requires(needed.name) or []
    assert {"aiohttp", "protobuf"} <= found and "torch" not in found
    assert "args" not in SERVICES["proxy"]["build"]
