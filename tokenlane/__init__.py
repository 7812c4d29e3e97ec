"""Tokenlane's public API: all that a policy plugin needs."""

from policies.backend import BackendView, EngineReport
from policies.base import AdmissionPolicy, Choice, Context, QueuePolicy, Refusal, RoutingPolicy
from policies.classes import RequestClass, Targets
from policies.request import Request

__all__ = [
    "AdmissionPolicy",
    "BackendView",
    "Choice",
    "Context",
    "EngineReport",
    "QueuePolicy",
    "Refusal",
    "Request",
    "RequestClass",
    "RoutingPolicy",
    "Targets",
]
