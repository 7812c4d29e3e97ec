"""Keeps a stream as its client asked for it, when the proxy has asked for usage too."""

from typing import Any

import msgspec

from proxy.protocol.sse import event_data


class _Choice(msgspec.Struct):
    finish_reason: Any = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Any = None
    system_fingerprint: Any = None


class UsageHider:
    """Drops the usage event, and gives the last chunk back the fingerprint that vLLM moved."""

    def __init__(self) -> None:
        self._finishing = b""

    def filter(self, events: list[bytes]) -> list[bytes]:
        kept = []
        for event in events:
            chunk, finishing = _read(event), self.flush()
            if chunk.usage and not chunk.choices:
                kept.append(_with_fingerprint(finishing, chunk.system_fingerprint))
            elif not chunk.system_fingerprint and any(c.finish_reason for c in chunk.choices or ()):
                kept.append(finishing)
                self._finishing = event
            else:
                kept += finishing, event
        return kept

    def flush(self) -> bytes:
        finishing, self._finishing = self._finishing, b""
        return finishing


def _read(event: bytes) -> _Chunk:
    try:
        return msgspec.json.decode(event_data(event) or b"", type=_Chunk)
    except (ValueError, RecursionError):
        return _Chunk()


def _with_fingerprint(event: bytes, fingerprint: object) -> bytes:
    if not event or not fingerprint:
        return event
    fields, _, rest = event.rpartition(b"}")
    return b'%b,"system_fingerprint":%b}%b' % (fields, msgspec.json.encode(fingerprint), rest)
