"""A fleet whose backends come and go, and are known by their IP addresses."""

from collections.abc import Mapping, Sequence

from backends.discovery.sources import Discovered
from backends.fleet import Fleet
from backends.settings import ANY_MODEL, BackendSettings, HealthSettings

# A model is expected back for about as long as it takes to replace a large model's only server.
_EXPECT_RETURN_S = 600.0


class ChangingFleet(Fleet):
    empty_sources: Sequence[BackendSettings] = ()
    _expected_until: Mapping[str, float] = {}
    """For each model of a discovered backend that has gone, until when it is expected back."""
    _discovered: Mapping[str, Discovered] = {}

    def configure(self, backends: Sequence[BackendSettings], health: HealthSettings) -> None:
        before = [each for each in self.endpoints if each.name in self._discovered]
        super().configure(backends, health)
        self._discovered = {
            backend.display_name: backend for backend in backends if isinstance(backend, Discovered)
        }
        now, gone = self._clock(), [each for each in before if each not in self.endpoints]
        self._expected_until = {
            **{model: until for model, until in self._expected_until.items() if until > now},
            **{
                model: now + _EXPECT_RETURN_S
                for endpoint in gone
                for model in endpoint.models.accepted or ()
            },
        }

    def serves(self, model: str | None, with_hosted: bool = True) -> bool:
        """Whether a backend serves the model, or is expected to soon.

        Clients then get a 503, which they retry, and not a 404.
        """
        return (
            super().serves(model, with_hosted)
            or not self.endpoints
            or self._expected_until.get(model or "", 0.0) > self._clock()
            or any(
                not source.models or model in source.models or ANY_MODEL in source.models
                for source in self.empty_sources
            )
        )

    @property
    def model_names(self) -> list[str]:
        """The names that clients are shown, including those of sources that are scaled to zero."""
        expected = {name for source in self.empty_sources for name in source.models or ()}
        return sorted(expected.union(super().model_names) - {ANY_MODEL})
