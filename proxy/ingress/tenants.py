"""Finds out whose a request is."""

import re
from collections.abc import Mapping, Sequence
from hashlib import sha256

from policies.api.request import NOBODY, Tenant
from proxy.config.schema import Auth, TenantSettings
from proxy.lifecycle.errors import RequestError, bad_request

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
    def __init__(self, tenants: Sequence[TenantSettings], auth: Auth) -> None:
        self._auth = auth
        self.by_name = {
            each.name: Tenant(each.name, each.priority, each.weight) for each in tenants
        }
        self.models = {each.name: each.models for each in tenants if each.models}
        """The only model names that a tenant may use and see, if it is kept to some."""
        # Found by digest, so the time of a look-up says nothing of how near a guess was.
        self._by_key = {_digest(key): self.by_name[t.name] for t in tenants for key in t.keys}

    def identify(self, headers: Mapping[str, str]) -> Tenant | RequestError:
        tenant: Tenant | None = NOBODY
        if self._by_key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            tenant = self._by_key.get(_digest(token if scheme.lower() == "bearer" else ""))
            tenant = tenant or self._by_key.get(_digest(headers.get("x-api-key", "")))
        if tenant is None:
            return _BAD_KEY
        return self._as_the_gateway_says(tenant, headers) if self._auth.trust_gateway else tenant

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


def _digest(key: str) -> bytes:
    return sha256(key.strip().encode(errors="replace")).digest()
