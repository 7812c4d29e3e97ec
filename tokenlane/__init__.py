"""Tokenlane's public API: all that a policy plugin needs.

Of these types' members, only those that docs/policies.md lists are kept from release to release.
"""

from policies.api.classes import RequestClass, Targets
from policies.api.policy import (
    AdmissionPolicy,
    Choice,
    Context,
    Hold,
    QueuePolicy,
    Refusal,
    RoutingPolicy,
)
from policies.api.request import Request, Tenant
from policies.predict.in_flight import Forecast
from policies.scheduler.backend import BackendView, EngineReport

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
