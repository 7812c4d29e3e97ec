"""Finds the tokens from which a broken answer goes on, with the help of a backend's tokenizer."""

import re
from collections.abc import Awaitable, Callable
from itertools import dropwhile
from typing import Any

from proxy.relay.resume.splice import ResumePoint
from proxy.relay.resume.writer import Json, Text, Writer

Ask = Callable[[str, Json], Awaitable[Any]]
"""Posts to a route of the backend. It gives the reply, or None if the backend refuses."""

_MAX_CHARACTER_BYTES = 4
_MARKER_START = re.compile(r"[<\[{]")
_OPENING_TOKENS = 8
# The markers of gpt-oss and Mistral, whose parsers must see an answer from its start.
_OF_STATEFUL_PARSERS = re.compile(r"<\|(start|channel)\|>|\[(/INST|/TOOL_RESULTS|THINK)\]")
_TEMPLATE_FIELDS = ("model", "messages", "tools", "chat_template_kwargs")
_SOME_REASONING, _SOME_TEXT = "someThoughts", "someWords"


class CannotResume(Exception):  # noqa: N818
    """The answer cannot be continued without a guess. Its argument is the reason."""


async def point_from_ids(writer: Writer, chat: Json, ask: Ask) -> ResumePoint:
    """The point of a stream that gave its token ids. They can be ahead of its text."""
    blocks, ids = writer.blocks, writer.answer_ids
    if not (writer.prompt_ids and ids):
        raise CannotResume("no_token_ids")
    is_parsed = bool(chat.get("tools")) or any(block.kind == "reasoning" for block in blocks)
    holds_text = is_parsed or bool(chat.get("stop"))
    if not holds_text and writer.num_last_ids == 1:  # that token was sent whole
        return ResumePoint(writer.prompt_ids, ids)
    for end in range(len(ids), max(0, len(ids) - _MAX_CHARACTER_BYTES), -1):
        text = await _detokenize(ids[:end], chat, ask)
        unsent = None if text is None else _text_after(blocks, text)
        if unsent is None or (is_parsed and _MARKER_START.search(unsent)):
            break
        if not unsent.endswith("\N{REPLACEMENT CHARACTER}"):  # else they end inside a character
            return ResumePoint(
                writer.prompt_ids, ids[:end], unsent, min(end, writer.reasoning_tokens)
            )
    if holds_text:
        raise CannotResume("held_text")
    return ResumePoint(writer.prompt_ids, ids)


async def check_parsers(writer: Writer, chat: Json, point: ResumePoint, ask: Ask) -> None:
    """Raises CannotResume unless the backend's parsers are known to start well in mid-answer."""
    has_reasoning = any(block.kind == "reasoning" for block in writer.blocks)
    if has_reasoning or chat.get("tools"):
        ids = point.prompt_ids[-_OPENING_TOKENS:] + point.answer_ids[:_OPENING_TOKENS]
        opening = await _detokenize(ids, chat, ask) or ""
        if _OF_STATEFUL_PARSERS.search(opening) or (has_reasoning and "<think>" not in opening):
            raise CannotResume("parser")


def _text_after(blocks: list[Text], text: str) -> str | None:
    """What follows the blocks in the text, or None unless there is only one way to place them."""
    start = found = 0
    for _, block in blocks:
        # Some tokenizers drop the space at the start of a text.
        sought = block if block in text else block.lstrip()
        if (found := text.find(sought, start)) < 0:
            return None
        start = found + len(sought)
    is_certain = found == 0 or text.find(sought, found + 1) < 0
    return text[start:] if is_certain else None


async def point_from_text(writer: Writer, chats: list[Json], ask: Ask) -> tuple[Json, ResumePoint]:
    """The point of a stream without token ids, and the one of `chats` that gives its prompt."""
    for chat in chats:
        prompt_ids = await _tokenize(_template_fields(chat), ask)
        if len(prompt_ids) == writer.prompt_tokens:
            break
    else:
        raise CannotResume("prompt_differs")
    reasoning, text = await _as_generated(writer, chat, prompt_ids, ask)
    reasoning_ids = await _tokenize_pieces(reasoning, chat, prompt_ids[0], ask)
    answer_ids = reasoning_ids + await _tokenize_pieces(text, chat, prompt_ids[0], ask)
    return chat, ResumePoint(prompt_ids, answer_ids, reasoning_tokens=len(reasoning_ids))


async def _as_generated(
    writer: Writer, chat: Json, prompt_ids: list[int], ask: Ask
) -> tuple[list[str], list[str]]:
    """The pieces of the reasoning, with the markers that the template shows, and of the text."""
    kinds = [block.kind for block in writer.blocks]
    reasoning = [piece.text for piece in writer.pieces if piece.kind == "reasoning"]
    text = [piece.text for piece in writer.pieces if piece.kind == "text"]
    if kinds == ["text"]:
        return [], text
    turn = {"role": "assistant", "content": _SOME_TEXT}
    turn |= dict.fromkeys(["reasoning", "reasoning_content"], _SOME_REASONING)
    sample = {"messages": [*chat["messages"], turn], "add_generation_prompt": False}
    ids = await _tokenize(_template_fields(chat) | sample, ask)
    written = await _detokenize(ids[len(prompt_ids) :], chat, ask) or ""
    markers = re.match(rf"(.*){_SOME_REASONING}(.*\S)(\s*){_SOME_TEXT}", written, re.DOTALL)
    if markers and ids[: len(prompt_ids)] == prompt_ids:
        opening, closing, gap = markers.groups()
        # Some parsers pass on the whitespace beside a marker, and some drop it.
        reasoning = [opening, *dropwhile(str.isspace, reasoning)]
        if kinds == ["reasoning"]:
            return reasoning, []
        if kinds == ["reasoning", "text"]:
            is_spaced = reasoning[-1] != reasoning[-1].rstrip()
            closed = [*reasoning, closing.lstrip() if is_spaced else closing]
            return closed, text if text[0] != text[0].lstrip() else [gap + text[0], *text[1:]]
    raise CannotResume("reasoning")


async def _tokenize_pieces(pieces: list[str], chat: Json, mark_id: int, ask: Ask) -> list[int]:
    """The tokens of a text that was streamed in these pieces.

    A model may spell a word in other tokens than a tokenizer would. So the pieces are kept apart
    by the prompt's first token, which is a special one, and that token is then taken out.
    """
    if not (whole := "".join(pieces)):
        return []
    question = {"model": chat["model"], "add_special_tokens": False}
    # With stop strings, vLLM's pieces do not end where its tokens do.
    if not chat.get("stop") and (mark := await _detokenize([mark_id], chat, ask)):
        marked = await _tokenize(question | {"prompt": mark.join(pieces)}, ask)
        ids = [each for each in marked if each != mark_id]
        if await _detokenize(ids, chat, ask) == whole:
            return ids
    return await _tokenize(question | {"prompt": whole}, ask)


def _template_fields(chat: Json) -> Json:
    fields = {name: chat[name] for name in _TEMPLATE_FIELDS if chat.get(name)}
    if effort := chat.get("reasoning_effort"):  # /tokenize does not pass it on to the template
        options = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        fields["chat_template_kwargs"] = options | fields.get("chat_template_kwargs", {})
    names = "add_generation_prompt", "continue_final_message"
    return fields | {name: chat[name] for name in names if name in chat}


async def _tokenize(question: Json, ask: Ask) -> list[int]:
    match await ask("/tokenize", question):
        case {"tokens": [int(), *_] as ids}:
            return list(ids)
    raise CannotResume("no_tokenizer")


async def _detokenize(ids: list[int], chat: Json, ask: Ask) -> str | None:
    match await ask("/detokenize", {"model": chat["model"], "tokens": ids}):
        case {"prompt": str(text)}:
            return text
    return None
