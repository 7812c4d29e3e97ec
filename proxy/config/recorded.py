"""Puts the scheduling sections of a config in a record file's header, and gets them back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from policies.builtin import BUILT_IN
from policies.scheduler.rules import QueueLimits
from proxy.config.reader import ConfigError

Tree = dict[str, Any]

# The only secrets that these sections can hold are tenants' keys and plugins' options.
_SECTIONS = (
    *("classifier", "admission", "queue", "routing", "disaggregation", "limits", "health"),
    *("prefix_index", "sessions", "models", "tenants"),
)


class RecordedConfig(NamedTuple):
    """The config that a replay runs with."""

    tree: Tree
    left_out: list[str]
    """The policies that a replay runs without."""


def without_secrets(config: Tree) -> Tree:
    """The sections to record, without tenants' keys and plugins' options.

    The classes are left out too, because the header has them in another place.
    """
    tree = _change_plugins(config, lambda name: {"policy": name})
    tree["tenants"] = [dict(each, keys=[]) for each in tree.get("tenants", ())]
    tree["health"] = {k: v for k, v in tree.get("health", {}).items() if k == "metrics_interval_s"}
    return tree


def recorded_config(setup: Tree) -> RecordedConfig:
    """Rebuilds a config from a header's `setup`.

    Plugins are left out, so that opening a record file never runs code.
    """
    try:
        return _config_in(setup)
    except (TypeError, AttributeError) as error:
        raise ConfigError("", f"the config in the records' header is damaged: {error}") from None


def _config_in(setup: Tree) -> RecordedConfig:
    left_out: list[str] = []

    def leave_out(name: str) -> Tree:
        left_out.append(name)
        return {}

    if (config := setup.get("config")) is None:  # 0.1.0 recorded only the policies' names
        left_out += setup.get("admission", ())
        config = {key: {"policy": setup[key]} for key in ("queue", "routing") if key in setup}
        config["disaggregation"] = {"mode": setup.get("disaggregation", "auto")}
    tree = _change_plugins(config, leave_out)
    tree |= {"classes": setup["classes"]} if "classes" in setup else {}
    return RecordedConfig(tree | {"auth": {"trust_gateway": True}}, left_out)


def _change_plugins(config: Tree, replacement: Callable[[str], Tree]) -> Tree:
    """Copies the recorded sections, with `replacement(name)` in place of each plugin."""
    built_in = {None, *(name for names in BUILT_IN.values() for name in names)}

    def changed(section: Tree) -> Tree:
        if section.get("policy") in built_in:
            return section
        limits = {key: section[key] for key in QueueLimits.__struct_fields__ if key in section}
        return limits | replacement(section["policy"])

    tree = {key: config[key] for key in _SECTIONS if key in config}
    tree["admission"] = list(filter(None, map(changed, tree.get("admission", ()))))
    tree |= {key: changed(tree[key]) for key in ("classifier", "queue", "routing") if key in tree}
    tree["disaggregation"] = {
        key: changed(value) if isinstance(value, dict) else value
        for key, value in tree.get("disaggregation", {}).items()
    }
    return tree
