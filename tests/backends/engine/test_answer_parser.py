"""An answer's reasoning, text and tool calls, in each family's format."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.engine.chat.formats import HERMES, LLAMA, MISTRAL_ARGS, MISTRAL_LIST
from backends.engine.chat.parser import AnswerParser

NAMES = ("get", "get_time")
GET, TIME = '{"name": "get", "arguments": {"a": "}\\""}}', '{"name":"get_time","arguments":{}}'
CALLS = [("call", "get"), ("arguments", '{"a": "}\\""}'), ("call", "get_time"), ("arguments", "{}")]


def parsed(pieces, style, **options):
    """Neighbouring deltas of one kind are joined."""
    parser, pieces, joined = AnswerParser(style, **{"tool_names": NAMES} | options), [*pieces], []
    for number, piece in enumerate([*pieces, ""]):
        for kind, text in parser.feed(piece, is_last=number == len(pieces)):
            if joined and joined[-1][0] == kind != "call":
                text = joined.pop()[1] + text
            joined.append((kind, text))
    return joined


@pytest.mark.parametrize(
    ("style", "options", "answer", "expected"),
    [
        (HERMES, {}, " a < b <tool \n", [("text", " a < b <tool \n")]),
        (
            HERMES,
            {},
            f"Wait.\n<tool_call>\n{GET}\n</tool_call>\n<tool_call>{TIME}</tool_call>Done",
            [("text", "Wait."), *CALLS, ("text", "Done")],
        ),
        (HERMES, {"is_parallel": False}, f"<tool_call>{GET}<tool_call>{TIME}", CALLS[:2]),
        (HERMES, {}, '<tool_call>{"arguments": {}, "name": "get_time"}</tool_call>', CALLS[2:]),
        (HERMES, {}, '<tool_call>{"name": "get_time"}</tool_call>', CALLS[2:]),
        (HERMES, {}, '<tool_call>{"name": "other"}</tool_call>', [("text", '{"name": "other"}')]),
        (HERMES, {}, "<tool_call>" + GET[:33], [CALLS[0], ("arguments", '{"a"')]),
        (HERMES, {"tool_names": ()}, "<tool_call>{}", [("text", "<tool_call>{}")]),
        (LLAMA, {}, f"{GET.replace('arguments', 'parameters')}; {TIME}", CALLS),
        (LLAMA, {}, '{"type": "function", "name": "get_time", "parameters": {}}', CALLS[2:]),
        (LLAMA, {}, '{"name": "Ada", "age": 36}', [("text", '{"name": "Ada", "age": 36}')]),
        (LLAMA, {}, f"Send {GET}", [("text", f"Send {GET}")]),
        (MISTRAL_LIST, {}, f'[TOOL_CALLS] [{GET[:-1]}, "id": "a1b2c3d4e"}}, {TIME}]', CALLS),
        (
            MISTRAL_ARGS,
            {},
            '[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{"a": "}\\""}[TOOL_CALLS]get_time[ARGS]{}',
            CALLS,
        ),
        (
            HERMES,
            {"reasoning": "optional"},
            f"<think>\nUse <tool_call>.\n</think>\n\n<tool_call>{TIME}</tool_call>",
            [("reasoning", "Use <tool_call>."), *CALLS[2:]],
        ),
        (HERMES, {"reasoning": "optional"}, " <thing>", [("text", " <thing>")]),
        (HERMES, {"reasoning": "open"}, "So\n</think>\nNo", [("reasoning", "So"), ("text", "No")]),
        (HERMES, {"reasoning": "open"}, "So </thi", [("reasoning", "So </thi")]),
    ],
)
def test_an_answer_is_read_alike_whole_or_a_character_at_a_time(style, options, answer, expected):
    assert parsed([answer], style, **options) == parsed(answer, style, **options) == expected


_tricky = st.lists(st.sampled_from([*'{}[]"\\ é', "</tool_call>", "[TOOL_CALLS]"])).map("".join)
_values = st.recursive(_tricky, lambda inner: st.dictionaries(_tricky, inner), max_leaves=3)


@given(
    st.sampled_from([HERMES, LLAMA, MISTRAL_LIST, MISTRAL_ARGS]),
    st.lists(st.tuples(st.sampled_from(NAMES), _values), min_size=1, max_size=3),
    st.integers(1, 9),
)
def test_calls_in_a_formats_own_form_are_read_back(style, calls, size):
    calls = [(name, json.dumps({"a": value})) for name, value in calls[: 3 if style.between else 1]]
    written = [style.head.replace("NAME", name) + given + style.tail for name, given in calls]
    answer = style.before + (style.between or "").join(written) + style.after
    pieces = [answer[start : start + size] for start in range(0, len(answer), size)]
    expected = [each for name, given in calls for each in (("call", name), ("arguments", given))]
    assert parsed(pieces, style) == expected
