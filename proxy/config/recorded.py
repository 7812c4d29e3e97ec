"""The part of a config that decides scheduling, as a record file's header holds it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from policies.builtin import BUILT_IN
from policies.scheduler.rules import QueueLimits

Tree = dict[str, Any]

# These have no place for a secret, apart from tenants' keys and plugins' options.
_SECTIONS = (
    *("classifier", "admission", "queue", "routing", "disaggregation", "limits", "health"),
    *("prefix_index", "sessions", "models", "tenants"),
)


class RecordedConfig(NamedTuple):
    tree: Tree
    left_out: list[str]
    """The policies that a replay runs without."""


def without_secrets(config: Tree) -> Tree:
    """A plugin keeps only its name. The classes are left out, since the header has them too."""
    tree = _change_plugins(config, lambda name: {"policy": name})
    tree["tenants"] = [dict(each, keys=[]) for each in tree.get("tenants", ())]
    tree["health"] = {k: v for k, v in tree.get("health", {}).items() if k == "metrics_interval_s"}
    return tree


def recorded_config(setup: Tree) -> RecordedConfig:
    """From a header's `setup`. Plugins are left out, so that a record file never runs code."""
    left_out: list[str] = []

    def leave_out(name: str) -> Tree:
        left_out.append(name)
        return {}

    if (config := setup.get("config")) is None:  # its policies are named, without their options
        left_out += setup.get("admission", ())
        config = {key: {"policy": setup[key]} for key in ("queue", "routing") if key in setup}
        config["disaggregation"] = {"mode": setup.get("disaggregation", "auto")}
    tree = _change_plugins(config, leave_out)
    tree |= {"classes": setup["classes"]} if "classes" in setup else {}
    return RecordedConfig(tree | {"auth": {"trust_gateway": True}}, left_out)


def _change_plugins(config: Tree, replacement: Callable[[str], Tree]) -> Tree:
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
