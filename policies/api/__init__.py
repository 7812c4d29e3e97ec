"""What a policy sees and returns. The `tokenlane` package exports all of it."""

from policies.api.backend import BackendView, EngineReport, Forecast, Interference
from policies.api.classes import RequestClass, Targets
from policies.api.decisions import Choice, Defer, Hold, Pending, Refusal
from policies.api.policy import (
    AdmissionPolicy,
    CacheLoad,
    Classifier,
    Context,
    QueuePolicy,
    Result,
    RoutingPolicy,
)
from policies.api.rates import RateLimiter, Rates, Reservation
from policies.api.request import Request, Session, Tenant

__all__ = [
    "AdmissionPolicy",
    "BackendView",
    "CacheLoad",
    "Choice",
    "Classifier",
    "Context",
    "Defer",
    "EngineReport",
    "Forecast",
    "Hold",
    "Interference",
    "Pending",
    "QueuePolicy",
    "RateLimiter",
    "Rates",
    "Refusal",
    "Request",
    "RequestClass",
    "Reservation",
    "Result",
    "RoutingPolicy",
    "Session",
    "Targets",
    "Tenant",
]
