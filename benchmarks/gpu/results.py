"""The benchmark's figures, which are printed and saved as they come."""

import contextlib
import json
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._sections: dict[str, dict[str, Any]] = {}
        self.has_failed = False

    def add(self, section: str, name: str, value: Any) -> None:
        rounded = json.loads(
            json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}")
        )
        self._sections.setdefault(section, {})[name] = rounded
        self._path.write_text(json.dumps(self._sections, indent=2) + "\n")
        self.has_failed |= isinstance(value, dict) and value.get("passed") is False
        print(f"{section}, {name}: {json.dumps(rounded)}", flush=True)

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Times a step. Time on a GPU is scarce, so one that fails does not stop the others."""
        started_at = time.monotonic()
        try:
            yield
        except Exception:
            self.add(name, "failure", {"passed": False, "error": traceback.format_exc()})
        self.add("seconds", name, time.monotonic() - started_at)
