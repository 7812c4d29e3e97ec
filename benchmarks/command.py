"""Runs one measurement of a group, which its first argument names."""

import sys
from importlib import import_module


def run_one(group: str, names: list[str]) -> None:
    if len(sys.argv) < 2 or (name := sys.argv.pop(1)) not in names:
        summaries = [
            str(import_module(f"{group}.{each}").__doc__).splitlines()[0] for each in names
        ]
        rows = "".join(f"\n  {each:16} {text}" for each, text in zip(names, summaries, strict=True))
        sys.exit(f"usage: python -m {group} NAME [OPTIONS], where NAME is one of:{rows}")
    import_module(f"{group}.{name}").main()
