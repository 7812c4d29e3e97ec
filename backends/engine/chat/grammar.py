"""Writes the grammar of a constrained answer, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from backends.engine.chat.conversation import Json, Reasoning
from backends.engine.chat.formats import END_THINK, MARKER, THINK, ChatFormat

# With free whitespace, a small model can fill its whole answer with newlines.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Schema(NamedTuple):
    json_schema: Json
    is_strict: bool = True
    """Whether a keyword that cannot be enforced is an error. Otherwise it is ignored."""


def answer_grammar(
    chat_format: ChatFormat,
    reasoning: Reasoning,
    text: Schema | None,
    tools: Mapping[str, Schema],
    is_parallel: bool,
) -> str:
    """A grammar for any reasoning, followed by JSON of the schema `text` or calls of `tools`."""
    tokens, style = chat_format.marker_tokens, chat_format.tools

    def literal(text: str) -> str:
        parts = filter(None, MARKER.split(text))
        return " ".join(f"<[{tokens[p]}]>" if p in tokens else json.dumps(p) for p in parts)

    answers, rules = [], []
    if text:
        answers.append("text")
        rules.append(f"text: {_json_rule(text)}")
    if tools:
        more = f"({literal(style.between)} call)*" if is_parallel and style.between else ""
        answers.append(f"{literal(style.before)} call {more} {literal(style.after)}")
        calls = [
            f"{literal(style.head.replace('NAME', name))} arguments_{number} {literal(style.tail)}"
            for number, name in enumerate(tools)
        ]
        rules.append("call: " + " | ".join(calls))
        rules += [f"arguments_{n}: {_json_rule(each)}" for n, each in enumerate(tools.values())]
    opening = ""
    if reasoning != "none":
        rules.append(rf"reasoning: /(.|\n)+/? <[{tokens[END_THINK]}]> /\n\n?/?")
        opening = "reasoning" if reasoning == "open" else f"(<[{tokens[THINK]}]> reasoning)?"
    return "\n".join([f"start: {opening} ({' | '.join(answers)})", *rules]) + "\n"


def _json_rule(schema: Schema) -> str:
    options = _JSON_STYLE | {"lenient": not schema.is_strict, "coerce_one_of": not schema.is_strict}
    return "%json " + json.dumps(schema.json_schema | {"x-guidance": options})
