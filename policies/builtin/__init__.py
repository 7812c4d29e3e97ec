"""The built-in policies, written against the public API, and the names that a config gives them."""

from policies.api.policy import AdmissionPolicy, Classifier, Policy, QueuePolicy, RoutingPolicy
from policies.builtin.first_match import FirstMatch
from policies.builtin.limits import Concurrency, KvPressure, RateLimit
from policies.builtin.queues import Deadline, Fair, Fifo, Priority
from policies.builtin.routing import (
    CacheAware,
    LeastRequests,
    PowerOfTwo,
    PrefixLoad,
    RoundRobin,
    SessionAffinity,
)
from policies.builtin.slo.admission import SloAdmission
from policies.builtin.slo.routing import SloRouting

BUILT_IN: dict[type[Policy], dict[str, type[Policy]]] = {
    Classifier: {"first_match": FirstMatch},
    AdmissionPolicy: {
        "concurrency": Concurrency,
        "kv_pressure": KvPressure,
        "rate_limit": RateLimit,
        "slo": SloAdmission,
    },
    QueuePolicy: {"deadline": Deadline, "fair": Fair, "fifo": Fifo, "priority": Priority},
    RoutingPolicy: {
        "cache_aware": CacheAware,
        "least_requests": LeastRequests,
        "power_of_two": PowerOfTwo,
        "prefix_load": PrefixLoad,
        "round_robin": RoundRobin,
        "session": SessionAffinity,
        "slo": SloRouting,
    },
}

DEFAULTS: dict[type[Policy], str] = {
    Classifier: "first_match",
    QueuePolicy: "deadline",
    RoutingPolicy: "slo",
}

__all__ = [
    "CacheAware",
    "Concurrency",
    "Deadline",
    "Fair",
    "Fifo",
    "FirstMatch",
    "KvPressure",
    "LeastRequests",
    "PowerOfTwo",
    "PrefixLoad",
    "Priority",
    "RateLimit",
    "RoundRobin",
    "SessionAffinity",
    "SloAdmission",
    "SloRouting",
]
