"""The names by which a config file picks a built-in policy."""

from policies.api.policy import AdmissionPolicy, Policy, QueuePolicy, RoutingPolicy
from policies.builtin import admission, queue_order, rate_limit, routing
from policies.builtin.slo import routing as slo

BUILT_IN: dict[type[Policy], dict[str, type[Policy]]] = {
    AdmissionPolicy: {
        "concurrency": admission.Concurrency,
        "kv_pressure": admission.KvPressure,
        "rate_limit": rate_limit.RateLimit,
        "slo": slo.SloAdmission,
    },
    QueuePolicy: {
        "deadline": queue_order.Deadline,
        "fair": queue_order.Fair,
        "fifo": queue_order.Fifo,
        "priority": queue_order.Priority,
    },
    RoutingPolicy: {
        "cache_aware": routing.CacheAware,
        "least_requests": routing.LeastRequests,
        "power_of_two": routing.PowerOfTwo,
        "prefix_load": routing.PrefixLoad,
        "round_robin": routing.RoundRobin,
        "session": routing.Session,
        "slo": slo.SloRouting,
    },
}

DEFAULT_QUEUE = "deadline"
DEFAULT_ROUTING = "slo"
