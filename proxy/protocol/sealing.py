"""Encrypts and authenticates small values, which any replica with the same config can open."""

import contextlib
from hashlib import sha512
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV


class Sealer(NamedTuple):
    secrets: tuple[str, ...]
    """The first seals, and any of them opens."""
    purpose: str
    """A value opens only for the purpose for which it was sealed."""

    def seal(self, value: bytes) -> bytes:
        """The same value always gives the same result."""
        return _cipher(self.secrets[0]).encrypt(value, [self.purpose.encode()])

    def open(self, sealed: bytes) -> bytes | None:
        for secret in self.secrets:
            with contextlib.suppress(InvalidTag):
                return _cipher(secret).decrypt(sealed, [self.purpose.encode()])
        return None


def _cipher(secret: str) -> AESSIV:
    return AESSIV(sha512(f"tokenlane {secret.strip()}".encode()).digest())
