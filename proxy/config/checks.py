"""Checks that the sections of a config, each of which is valid alone, agree with each other."""

from collections import Counter
from collections.abc import Iterable

import yaml

from backends.address import is_loopback
from policies.api.classes import UNMATCHED
from policies.builtin import Concurrency
from policies.builtin.limits import RateLimit
from policies.scheduler.rules import Rules
from proxy.config.reader import ConfigError, unknown
from proxy.config.schema import Config
from proxy.protocol.routes import RouteTable


def check(config: Config, rules: Rules, routes: RouteTable, host: str, num_workers: int) -> None:
    _check_backends(config, host)
    _check_redis(config, num_workers)
    _check_classes(config, rules, routes)
    _check_gateway(config, host)
    _check_tenants(config, rules)
    _check_models(config)


def check_keys_are_kept(before: Config, after: Config, content: bytes) -> None:
    """Refuses a reload that would let strangers in, as a file that is cut short would."""
    # This loader tells a written `null` from a value that is missing.
    written = yaml.load(content, yaml.BaseLoader)
    old_keys, new_keys = before.client_keys, after.client_keys
    # It does not count if it was there before, where it could come ahead of the cut.
    is_opened = after.allow_anonymous and not before.allow_anonymous
    auth = written.get("auth")
    lists = {"tenants": written.get("tenants")} if any(t.keys for t in before.tenants) else {}
    if before.auth.gateway_keys:
        lists["gateway_keys"] = auth.get("gateway_keys") if isinstance(auth, dict) else None
    for name, given in () if new_keys or is_opened else lists.items():
        if given != []:
            reason = f"this would drop every client's key; if that is meant, write `{name}: []`"
            raise ConfigError(name, reason)
    admin = written.get("admin")
    is_null = isinstance(admin, dict) and admin.get("key") in ("null", "~")
    if before.admin.key and not (after.admin.key or is_null):
        raise ConfigError(
            "admin.key", "this would drop the admin key; if that is meant, write `key: null`"
        )
    for key in {*new_keys, *after.secrets} - {*old_keys, *before.secrets}:
        if content.endswith(key.encode()):
            raise ConfigError("", "it ends in a key that may be cut short; add a last line break")


def may_hold_backend_keys(config: Config, host: str) -> bool:
    """Whether the proxy may use backends' API keys, because no stranger can send it requests."""
    return bool(config.client_keys) or config.allow_anonymous or is_loopback(host)


def _check_backends(config: Config, host: str) -> None:
    _check_unique("backends", "url", [backend.address.root for backend in config.backends])
    _check_unique("backends", "name", [backend.display_name for backend in config.backends])
    sources = config.discovery.sources
    _check_unique("discovery", "name", [source.display_name for source in sources])
    has_keys = any(backend.credentials for backend in (*config.backends, *sources))
    if has_keys and not may_hold_backend_keys(config, host):
        raise ConfigError(
            "allow_anonymous",
            f"anyone who reaches {host} would use the backends' api_key or other credentials; "
            "set this to true if that is meant, or give the clients keys under `tenants`",
        )


def _check_redis(config: Config, num_workers: int) -> None:
    if config.redis is None:
        if num_workers > 1:
            raise ConfigError("redis", "--workers needs it, as workers share their state there")
        return
    from proxy.config.redis_clients import check_url  # redis-py takes a while to import

    try:
        check_url(config.redis)
    except ValueError as error:
        raise ConfigError("redis.url", str(error)) from None


def _check_classes(config: Config, rules: Rules, routes: RouteTable) -> None:
    names = [request_class.name for request_class in config.classes]
    _check_unique("classes", "name", names)
    for index, request_class in enumerate(config.classes):
        for route in set(request_class.routes) - routes.paths:
            raise unknown("route", route, routes.paths, f"classes[{index}].routes")
        if not _may_have_backend(config, request_class.backend_labels):
            raise ConfigError(f"classes[{index}].backend_labels", "no backend has these labels")
    for index, named in enumerate(rules.admission):
        if isinstance(named.policy, Concurrency):
            for name in named.policy.per_class.keys() - {*names, UNMATCHED.name}:
                raise unknown("class", name, names, f"admission[{index}].per_class")


def _may_have_backend(config: Config, labels: dict[str, str]) -> bool:
    """Whether some backend can have these labels. With none configured, a flag will add them."""
    fixed, pods = (*config.backends, *config.discovery.dns), config.discovery.kubernetes
    return (
        not (fixed or pods)
        or any(labels.items() <= each.labels.items() for each in fixed)
        or any(source.may_find(labels) for source in pods)
    )


def _check_gateway(config: Config, host: str) -> None:
    if config.auth.trust_gateway and config.auth.gateway_keys:
        reason = "it would let every caller name a tenant, so leave it out beside gateway_keys"
        raise ConfigError("auth.trust_gateway", reason)
    if config.auth.trust_gateway and not (config.client_keys or is_loopback(host)):
        reason = f"anyone who reaches {host} could pass for any tenant; use auth.gateway_keys"
        raise ConfigError("auth.trust_gateway", reason)


def _check_tenants(config: Config, rules: Rules) -> None:
    _check_unique("tenants", "name", names := [tenant.name for tenant in config.tenants])
    keys = {config.admin.key.strip()} if config.admin.key else set()
    if not keys.isdisjoint(of_gateways := {key.strip() for key in config.auth.gateway_keys}):
        raise ConfigError("auth.gateway_keys", "one is also the admin's")
    keys |= of_gateways
    for index, tenant in enumerate(config.tenants):
        own = {key.strip() for key in tenant.keys}
        if not (own or config.auth.has_gateway):
            raise ConfigError(
                f"tenants[{index}]",
                "needs `keys`, unless a gateway names it; see auth.gateway_keys",
            )
        if own & keys:
            raise ConfigError(
                f"tenants[{index}].keys", "one is also another tenant's, a gateway's or the admin's"
            )
        keys |= own
    limits = [each.policy for each in rules.admission if isinstance(each.policy, RateLimit)]
    if len(limits) > 1:
        raise ConfigError("admission", "rate_limit is given twice; put all rates in one")
    named: dict[str, Iterable[str]] = {
        f"classes[{index}].tenants": each.tenants for index, each in enumerate(config.classes)
    }
    for each in rules.admission:
        if isinstance(each.policy, RateLimit | Concurrency):
            named[f"admission: {each.name}.per_tenant"] = each.policy.per_tenant
    for place, given in () if config.auth.has_gateway else named.items():
        for name in set(given).difference(names):
            raise unknown("tenant", name, names or ["(none)"], place)


def _check_models(config: Config) -> None:
    _check_unique("models", "name", names := [alias.name for alias in config.models])
    for index, alias in enumerate(config.models):
        for model in (*(target.model for target in alias.targets), *alias.fallbacks):
            if model in names and model != alias.name:
                reason = f"`{model}` is another name of this section; give a backend's model"
                raise ConfigError(f"models[{index}]", reason)


def _check_unique(place: str, key: str, values: list[str]) -> None:
    for value, times in Counter(values).items():
        if times > 1:
            raise ConfigError(place, f"the {key} {value} is given {times} times")
