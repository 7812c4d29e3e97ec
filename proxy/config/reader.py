"""Reads YAML into typed settings, with errors that name the place and never repeat a secret."""

import contextlib
import difflib
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect

T = TypeVar("T")

_VARIABLE = re.compile(
    r"""(?P<escape>\$\$\{)
    | \$\{ (?P<name>\w+) (?: :- (?P<default>(?:(?!\$\{)[^}])*) )? \}
    | \$\{ file: (?P<file>(?:(?!\$\{)[^}])+) \}
    | \$\{""",
    re.VERBOSE,
)
_UNKNOWN_FORM = "expected ${NAME}, ${NAME:-default} or ${file:PATH}; write $${ for a plain ${"
_YAML_WORDS = {"`object`": "a mapping", "`array`": "a list", "`str`": "text", "`null`": "nothing"}


class ConfigError(Exception):
    """A mistake in a config or a profile, with the place where it is."""

    def __init__(self, place: str, reason: str) -> None:
        super().__init__(f"{place}: {reason}" if place else reason)


class _Loader(yaml.SafeLoader):
    """PyYAML's safe loader, without the rules by which it would silently misread a config."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a key that is given twice, and keeps keys such as `on` and `1.10` as text."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                line = f"line {key.start_mark.line + 1}"
                raise ConfigError(line, f"the key `{name}` is given twice")
            seen.add(name)
            if isinstance(key, yaml.ScalarNode) and name != "<<":
                key.tag = self.DEFAULT_SCALAR_TAG
        return node

    def construct_int(self, node: yaml.ScalarNode) -> int:
        """Reads 0500 as 500, as YAML 1.2 does, and not as octal."""
        is_decimal = re.fullmatch(r"[-+]?\d+", node.value)
        return int(node.value) if is_decimal else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_int)


def parse_yaml(content: bytes, folder: Path = Path()) -> dict[str, Any]:
    """Parses a YAML mapping and fills in its variables. It reads ${file:PATH} from `folder`."""
    try:
        tree = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(place, f"not valid YAML: {error.problem}{_hint(content)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError("", f"not valid YAML: {str(error).splitlines()[0]}") from None
    if tree is None:
        raise ConfigError("", "the file is empty")
    if not isinstance(tree, dict):
        raise ConfigError("", "expected a mapping of sections, such as `backends:`")
    try:
        expanded: dict[str, Any] = _expand(tree, "", folder)
    except RecursionError:
        raise ConfigError("", "an anchor refers to itself") from None
    return expanded


def _hint(content: bytes) -> str:
    """Points to a no-break space. Text from a web page has them, and an editor shows none."""
    before, found, _ = content.partition("\N{NO-BREAK SPACE}".encode())
    number = before.count(b"\n") + 1
    return f"; line {number} has a no-break space, which YAML takes for a letter" if found else ""


def _expand(value: Any, place: str, folder: Path) -> Any:
    """Fills in ${VARIABLE} and ${file:PATH} after parsing, so that their values need no quoting."""
    if isinstance(value, dict):
        if any("${" in str(key) for key in value):
            raise ConfigError(place, "a variable can stand in a value, but not in a key")
        return {key: _expand(item, _join(place, key), folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, f"{place}[{index}]", folder) for index, item in enumerate(value)]
    if not isinstance(value, str):
        return value

    def value_of(found: re.Match[str]) -> str:
        if found["escape"]:
            return "${"
        if found["file"]:
            return _text_of(folder / found["file"])
        if not found["name"]:
            raise ConfigError(place, _UNKNOWN_FORM)
        if found["default"] is None:
            return os.environ[found["name"]]
        return os.environ.get(found["name"]) or found["default"]

    try:
        return _VARIABLE.sub(value_of, value)
    except KeyError as error:
        raise ConfigError(place, f"the variable {error.args[0]} is not set") from None
    except OSError as error:
        raise ConfigError(place, f"{error.filename} cannot be read: {error.strerror}") from None


def _text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace").strip()


def named_files(content: bytes, folder: Path) -> list[str]:
    """Reads the files that a config names, so that a reload can notice a rotated secret."""
    texts = []
    for found in _VARIABLE.finditer(content.decode(errors="replace")):
        with contextlib.suppress(OSError, ValueError):
            texts += [_text_of(folder / found["file"])] if found["file"] else []
    return texts


def convert(tree: object, kind: type[T], place: str = "") -> T:
    """Converts parsed YAML to typed settings. `place` is where the tree is in its file."""
    tree = _checked(tree, inspect.type_info(kind), place)
    try:
        return msgspec.convert(tree, kind, strict=False)  # a variable's value is always text
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `$")
        for word, plain in _YAML_WORDS.items():
            reason = reason.replace(word, plain)
        reason = reason.replace("Object missing required field", "missing the key")
        where = (place + path.removesuffix("`")).removeprefix(".")
        raise ConfigError(where, reason[0].lower() + reason[1:]) from None


def unknown(what: str, given: str, valid: Collection[str], place: str) -> ConfigError:
    """The error for an unknown name, which suggests the nearest valid one."""
    reason = f"unknown {what} `{given}`"
    if nearest := difflib.get_close_matches(given.lower(), valid, n=1, cutoff=0.5):
        return ConfigError(place, f"{reason}; did you mean `{nearest[0]}`?")
    return ConfigError(place, f"{reason}; expected one of {', '.join(sorted(valid))}")


def _checked(value: object, kind: inspect.Type, place: str) -> object:
    """Checks keys and patterns with clearer errors than msgspec's, and drops keys with no value."""
    if isinstance(kind, inspect.UnionType):
        return _checked(value, kind.types[0], place) if kind.includes_none else value
    if isinstance(kind, inspect.Metadata):
        pattern = getattr(kind.type, "pattern", None)
        if pattern and isinstance(value, str) and not re.search(pattern, value):
            wanted = (kind.extra_json_schema or {}).get("description", pattern)
            raise ConfigError(place, f"expected {wanted}")
        return _checked(value, kind.type, place)
    if isinstance(kind, inspect.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in kind.fields}
        check_keys(value, fields, place)
        return {
            key: _checked(item, fields[key], _join(place, key))
            for key, item in value.items()
            if item is not None
        }
    if isinstance(kind, inspect.DictType) and isinstance(value, dict):
        return {k: _checked(item, kind.value_type, _join(place, k)) for k, item in value.items()}
    if isinstance(kind, inspect.CollectionType) and isinstance(value, list):
        return [_checked(item, kind.item_type, f"{place}[{i}]") for i, item in enumerate(value)]
    return value


def check_keys(given: Collection[str], valid: Collection[str], place: str) -> None:
    """Refuses an unknown key. It suggests none that is already there, as none may be repeated."""
    for key in given:
        if key not in valid:
            raise unknown("key", key, [each for each in valid if each not in given] or valid, place)


def _join(place: str, key: str) -> str:
    return f"{place}.{key}" if place else key
