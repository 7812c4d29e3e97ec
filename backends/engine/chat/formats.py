"""The ways in which the supported model families write tool calls and reasoning."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

THINK, END_THINK = "<think>", "</think>"
TOOL_MARKERS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
MARKER = re.compile("(" + "|".join(map(re.escape, TOOL_MARKERS)) + ")")

_JSON_HEAD = (
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(NAME)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes tool calls: `before`, the calls joined by `between`, then `after`.

    One call is `head`, with the tool's name in place of NAME, then its arguments, then `tail`.
    """

    before: str
    between: str | None
    """The text between two calls, or None if the model makes one call at a time."""
    after: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    head_pattern: str = _JSON_HEAD
    """Matches `head` with the variations that an unconstrained model writes."""
    needs_short_ids: bool = False

    @property
    def opener(self) -> str:
        """The marker that ends the text and begins the calls, if the format has one."""
        found = MARKER.match(self.before)
        return found[0] if found else ""


HERMES = ToolFormat("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
LLAMA = ToolFormat("", None, head='{"name": "NAME", "parameters": ')
MISTRAL_LIST = ToolFormat("[TOOL_CALLS][", ", ", "]", needs_short_ids=True)
MISTRAL_ARGS = ToolFormat(
    "[TOOL_CALLS]",
    "[TOOL_CALLS]",
    head="NAME[ARGS]",
    tail="",
    head_pattern=r"\[TOOL_CALLS\]\s*(NAME)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*(?=\{)",
    needs_short_ids=True,
)

# A chat template has the format of the first of these texts that it contains.
_FORMAT_BY_MARKER = {
    "[ARGS]": MISTRAL_ARGS,
    "[TOOL_CALLS]": MISTRAL_LIST,
    "<tool_call>": HERMES,
    '"parameters": ': LLAMA,
}


@dataclass(frozen=True)
class ChatFormat:
    tools: ToolFormat = HERMES
    template_has_tools: bool = False
    """Whether the template shows tools. If not, the engine puts them in the system message."""
    has_reasoning: bool = False
    marker_tokens: Mapping[str, int] = field(default_factory=dict)
    """The markers that are single tokens of the vocabulary."""

    @classmethod
    def detect(cls, template: str, added_tokens: Mapping[str, int]) -> "ChatFormat":
        known = next((tools for text, tools in _FORMAT_BY_MARKER.items() if text in template), None)
        markers = {THINK, END_THINK, *TOOL_MARKERS} & added_tokens.keys()
        return cls(
            known or HERMES,
            template_has_tools=known is not None,
            has_reasoning={THINK, END_THINK} <= markers and "think>" in template,
            marker_tokens={marker: added_tokens[marker] for marker in markers},
        )
