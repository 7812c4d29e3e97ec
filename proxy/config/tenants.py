"""Finds out whose a request is, and gives each tenant the secrets that keep it apart."""

import hmac
import re
from collections.abc import Mapping
from hashlib import sha256

from policies.api.request import NOBODY, Tenant
from proxy.config.schema import Config
from proxy.protocol.errors import RequestError, bad_request
from proxy.protocol.response_ids import ResponseIds
from proxy.protocol.sealing import Sealer

_BAD_KEY = bad_request(
    "invalid_api_key", "This needs a valid API key, as a bearer token or in x-api-key.", 401
)
_BAD_GATEWAY_HEADER = bad_request(
    "invalid_header",
    "x-tokenlane-tenant takes up to 128 letters, digits and . _ : @ -, "
    "and x-tokenlane-priority a whole number.",
)
_NAME = re.compile(r"[\w.:@-]{1,128}", re.ASCII)
_PRIORITY = re.compile(r"-?[0-9]{1,6}")


class Tenants:
    def __init__(self, config: Config) -> None:
        self._config, self._auth, tenants = config, config.auth, config.tenants
        self._keys = {each.name: each.keys for each in tenants if each.keys}
        self.by_name = {
            each.name: Tenant(each.name, each.priority, each.weight) for each in tenants
        }
        self.models = {each.name: each.models for each in tenants if each.models}
        """The only model names that a tenant may use and see, if it is kept to some."""
        # Found by digest, so the time of a look-up says nothing of how near a guess was.
        self._by_key = {_digest(key): self.by_name[t.name] for t in tenants for key in t.keys}
        self._gateways = set(map(_digest, self._auth.gateway_keys))

    def identify(self, headers: Mapping[str, str]) -> Tenant | RequestError:
        tenant: Tenant | None = NOBODY
        if self._by_key or self._gateways:
            given = _digests_in(headers)
            if not self._gateways.isdisjoint(given):
                return self._as_the_gateway_says(NOBODY, headers)
            tenant = next(filter(None, map(self._by_key.get, given)), None)
        if tenant is None:
            return _BAD_KEY
        return self._as_the_gateway_says(tenant, headers) if self._auth.trust_gateway else tenant

    def cache_salt(self, tenant: Tenant) -> bytes | None:
        """The secret from which the tenant's cache salts come, or None if caches are shared."""
        is_wanted = self._auth.cache_salt_per_tenant
        if not (self._config.has_tenants if is_wanted is None else is_wanted):
            return None
        secret = (self._config.secrets or self._keys_of(tenant))[0].strip()
        return hmac.digest(secret.encode(), f"cache salt of {tenant.name or ''}".encode(), "sha256")

    def response_ids(self, tenant: Tenant, headers: Mapping[str, str]) -> ResponseIds:
        """With no other secret, ids last as long as the key with which they were made."""
        if not self._config.has_tenants:
            return ResponseIds(Sealer(("",), "response"), allows_plain=True)
        given = _digests_in(headers)
        keys = sorted(self._keys_of(tenant), key=lambda key: _digest(key) not in given)
        sealer = Sealer((*self._config.secrets, *keys), f"response of {tenant.name or ''}")
        return ResponseIds(sealer, allows_plain=False)

    def _keys_of(self, tenant: Tenant) -> tuple[str, ...]:
        """Its keys. One that only a gateway names borrows the gateway's, or the first tenant's."""
        own = self._keys.get(tenant.name or "") or self._auth.gateway_keys
        return own or next(iter(self._keys.values()), ("",))

    def _as_the_gateway_says(
        self, tenant: Tenant, headers: Mapping[str, str]
    ) -> Tenant | RequestError:
        if (name := headers.get("x-tokenlane-tenant")) is not None:
            if not _NAME.fullmatch(name):
                return _BAD_GATEWAY_HEADER
            tenant = self.by_name.get(name) or Tenant(name)
        if (priority := headers.get("x-tokenlane-priority")) is not None:
            if not _PRIORITY.fullmatch(priority):
                return _BAD_GATEWAY_HEADER
            tenant = tenant._replace(priority=int(priority))
        return tenant


def _digests_in(headers: Mapping[str, str]) -> tuple[bytes, bytes]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return _digest(token if scheme.lower() == "bearer" else ""), _digest(
        headers.get("x-api-key", "")
    )


def _digest(key: str) -> bytes:
    return sha256(key.strip().encode(errors="replace")).digest()
