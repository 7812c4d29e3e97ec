"""Finds a policy by its name: built in, an entry point, `module:Class` or `./file.py:Class`."""

import sys
import traceback
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from xxhash import xxh64_hexdigest

from policies.api.policy import AdmissionPolicy, Classifier, Policy, QueuePolicy, RoutingPolicy
from policies.builtin import BUILT_IN, DEFAULTS
from policies.scheduler.rules import Named
from proxy.config.reader import ConfigError, check_keys, convert, unknown

P = TypeVar("P", bound=Policy)

ENTRY_POINT_GROUP = "tokenlane.policies"

# A policy must define at least one of its kind's methods.
_METHODS: dict[type[Policy], tuple[str, ...]] = {
    Classifier: ("classify",),
    AdmissionPolicy: ("admit", "on_arrival", "on_dispatch", "on_finish"),
    QueuePolicy: ("rank",),
    RoutingPolicy: ("choose",),
}


class PolicyLoader:
    """Builds the policies of one config.

    It runs each plugin file once, so a new loader sees the file's newest code.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[Path, ModuleType] = {}

    def build(
        self,
        kind: type[P],
        section: dict[str, Any],
        place: str,
        other_keys: tuple[str, ...] = (),
    ) -> Named[P]:
        """Builds the policy that a section names, with the section's keys as its options.

        `other_keys` are allowed in the section, but are not options of the policy.
        """
        name, other_keys = section.get("policy") or DEFAULTS.get(kind), ("policy", *other_keys)
        if not isinstance(name, str):
            raise ConfigError(place, "needs the key `policy`, with a policy's name")
        try:
            found = self.find(kind, name, f"{place}.policy")
            check_keys(section, (*other_keys, *found.__struct_encode_fields__), place)
            options = {key: value for key, value in section.items() if key not in other_keys}
            policy = convert(options, found, place)
            fields: Any = policy.body_fields
            if isinstance(fields, str) or not all(isinstance(each, str) for each in fields):
                raise ConfigError(place, f"the body_fields of `{name}` must be a tuple of names")
            return Named(name, policy)
        except ConfigError:
            raise
        except (Exception, SystemExit) as error:
            raise ConfigError(place, f"`{name}` failed to load: {describe(error)}") from None

    def find(self, kind: type[P], name: str, place: str) -> type[P]:
        installed = entry_points(group=ENTRY_POINT_GROUP) if name not in BUILT_IN[kind] else None
        found: object
        if installed is None:
            found = BUILT_IN[kind][name]
        elif ":" in name:
            source, _, attribute = name.rpartition(":")
            module = self._run_file(source) if source.endswith(".py") else import_module(source)
            if not hasattr(module, attribute):
                public = [key for key, value in vars(module).items() if isinstance(value, type)]
                raise unknown("class", attribute, public, place)
            found = getattr(module, attribute)
        elif name in installed.names:
            found = installed[name].load()
        else:
            raise unknown("policy", name, [*BUILT_IN[kind], *installed.names], place)
        if not (isinstance(found, type) and issubclass(found, kind)):
            raise ConfigError(place, f"`{name}` is not a subclass of tokenlane.{kind.__name__}")
        if all(getattr(found, method) is getattr(kind, method) for method in _METHODS[kind]):
            raise ConfigError(place, f"`{name}` does not define {_METHODS[kind][0]}()")
        return found

    def _run_file(self, source: str) -> ModuleType:
        path = self._folder / source
        if path not in self._files:
            # importlib's bytecode cache would miss an edit of the same size within one second.
            module = ModuleType(f"tokenlane_plugin_{xxh64_hexdigest(bytes(path))}")
            module.__file__ = str(path)
            sys.modules[module.__name__] = self._files[path] = module
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return self._files[path]


def describe(error: BaseException) -> str:
    """Describes an error on one line, with the place in the plugin that raised it."""
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, SyntaxError | OSError | ImportError):
        return text
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{text} ({Path(frame.filename).name}, line {frame.lineno})"
