"""The `policies` command. It takes the names, help and options from the policies' classes."""

from importlib.metadata import entry_points
from typing import get_args

import msgspec
from rich.console import Console
from rich.table import Table

from policies.api.policy import Policy
from policies.builtin import BUILT_IN, DEFAULTS
from proxy.config.plugins import ENTRY_POINT_GROUP, describe


def policies() -> None:
    """List the built-in and installed policies, with their options."""
    console, installed = Console(markup=False, highlight=False), {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            installed[entry.name] = entry.load()
        except Exception as error:
            console.print(f"{entry.name} failed to load: {describe(error)}", style="red")
    for kind, built_in in BUILT_IN.items():
        plugins = {
            name: found
            for name, found in installed.items()
            if isinstance(found, type) and issubclass(found, kind)
        }
        table = Table(box=None)
        table.add_column(kind.__name__.removesuffix("Policy").lower(), no_wrap=True, min_width=26)
        table.add_column()
        for name, policy in sorted((plugins | built_in).items()):
            mark = " (default)" if name == DEFAULTS.get(kind) else ""
            table.add_row(f"  {name}{mark}", (policy.__doc__ or "").strip().partition("\n")[0])
            for option, description in _options(policy):
                table.add_row(f"    {option}", description, style="dim")
        console.print(table, "")


def _options(policy: type[Policy]) -> list[tuple[str, str]]:
    rows = []
    for field in msgspec.structs.fields(policy):
        notes = [
            note.description
            for note in get_args(field.type)
            if isinstance(note, msgspec.Meta) and note.description
        ]
        if field.required:
            value = "(required)"
        else:
            default = (
                field.default_factory() if field.default is msgspec.NODEFAULT else field.default
            )
            value = "unset" if default is None else str(default)
        rows.append((f"{field.encode_name}: {value}", " ".join(notes)))
    return rows
