"""The built-in policies, written against the public API, and the names that a config gives them."""

from policies.api.policy import AdmissionPolicy, Classifier, Policy, QueuePolicy, RoutingPolicy
from policies.builtin.cache_aware import CacheAware
from policies.builtin.concurrency import Concurrency
from policies.builtin.deadline import Deadline
from policies.builtin.fair import Fair
from policies.builtin.fifo import Fifo
from policies.builtin.first_match import FirstMatch
from policies.builtin.kv_pressure import KvPressure
from policies.builtin.least_requests import LeastRequests
from policies.builtin.power_of_two import PowerOfTwo
from policies.builtin.prefix_load import PrefixLoad
from policies.builtin.priority import Priority
from policies.builtin.rate_limit import RateLimit
from policies.builtin.round_robin import RoundRobin
from policies.builtin.session import SessionAffinity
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
