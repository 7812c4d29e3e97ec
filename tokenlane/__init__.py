"""Tokenlane's public API: all that a policy plugin needs.

Of these types' members, only those that docs/policies.md lists are kept from release to release.
"""

from policies.backend import BackendView, EngineReport
from policies.base import (
    AdmissionPolicy,
    Choice,
    Context,
    Hold,
    QueuePolicy,
    Refusal,
    RoutingPolicy,
)
from policies.classes import RequestClass, Targets
from policies.costs.stay import Forecast
from policies.request import Request, Tenant

__all__ = [
    "AdmissionPolicy",
    "BackendView",
    "Choice",
    "Context",
    "EngineReport",
    "Forecast",
    "Hold",
    "QueuePolicy",
    "Refusal",
    "Request",
    "RequestClass",
    "RoutingPolicy",
    "Targets",
    "Tenant",
]
