"""A classifier that lets the request body choose the class.

classifier: {policy: ./plugins/service_tier.py:ByServiceTier}
classes: [{name: standard, ttft_ms: 1000}, {name: flex, priority: -1}]
"""

from collections.abc import Mapping, Sequence

from tokenlane import BackendView, Context, FirstMatch, Request, RequestClass


class ByServiceTier(FirstMatch):
    """Picks the class that `service_tier` names, or else the first that matches."""

    body_fields = ("service_tier",)

    def classify(
        self,
        request: Request,
        classes: Mapping[str, RequestClass],
        backends: Sequence[BackendView],
        context: Context,
    ) -> RequestClass | None:
        named = classes.get(str(request.fields.get("service_tier")))
        return named or super().classify(request, classes, backends, context)
