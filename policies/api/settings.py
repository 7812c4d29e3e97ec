"""The base of every struct that a config file fills, and the value ranges they share."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]
PositiveInt = Annotated[int, Meta(ge=1)]
PositiveFloat = Annotated[float, Meta(gt=0)]
NonNegativeFloat = Annotated[float, Meta(ge=0)]
# Names travel in reply headers and metric labels.
Name = Annotated[
    str,
    Meta(pattern=r"\A[A-Za-z0-9._:-]+\Z", description="letters, digits and . _ : - only"),
]


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    pass
