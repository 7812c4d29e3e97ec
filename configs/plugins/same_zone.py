"""A routing policy that filters the backends, and lets `slo` choose among the rest.

routing: {policy: ./plugins/same_zone.py:SameZone, header: x-zone, max_hold_ms: 5000}
"""

from collections.abc import Sequence

from tokenlane import BackendView, Choice, Context, Defer, Hold, Request, SloRouting


class SameZone(SloRouting):
    """Keeps a request in the zone that its header names, as long as that zone has a backend."""

    header: str = "x-zone"

    def choose(
        self, request: Request, backends: Sequence[BackendView], context: Context
    ) -> Choice | Hold | Defer:
        zone = request.headers.get(self.header)
        near = [each for each in backends if zone and each.labels.get("zone") == zone]
        return super().choose(request, near or backends, context)
