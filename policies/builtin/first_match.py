"""The `first_match` classifier."""

from collections.abc import Mapping, Sequence

from policies.api import (
    BackendView,
    Classifier,
    Context,
    Request,
    RequestClass,
)


class FirstMatch(Classifier):
    """The first class whose bounds, models, routes and tenants fit the request."""

    def classify(
        self,
        request: Request,
        classes: Mapping[str, RequestClass],
        backends: Sequence[BackendView],
        context: Context,
    ) -> RequestClass | None:
        uncached_tokens = request.prompt_tokens
        if any(each.looks_at_cache for each in classes.values()):
            uncached_tokens -= max((each.cached_tokens(request) for each in backends), default=0)
        for each in classes.values():
            if each.matches(
                model=request.model,
                route=request.route,
                prompt_tokens=request.prompt_tokens,
                uncached_tokens=uncached_tokens,
                output_tokens=request.expected_output_tokens,
                alias=request.alias,
                tenant=request.tenant.name,
            ):
                return each
        return None
