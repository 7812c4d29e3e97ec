"""A tokenizer that makes a token of every four bytes, so equal text gives equal tokens cheaply."""

from array import array
from collections.abc import Callable

from backends.engine.chat.conversation import Conversation
from backends.engine.chat.formats import ChatFormat
from backends.engine.sequence import Grammar

BYTES_PER_TOKEN = 4
WORD, END = 0, 1


class ByteTokenizer:
    vocab_size = 2**32
    end_tokens = frozenset({END})
    chat_format = ChatFormat()

    def encode(self, text: str, add_special_tokens: bool = True) -> "array[int]":
        data = text.encode()
        return array("I", data + b" " * (-len(data) % BYTES_PER_TOKEN))

    def render_chat(self, conversation: Conversation) -> str:
        return "".join(message["content"] for message in conversation.messages)

    def decoder(self, prompt: "array[int]") -> Callable[[int], str]:
        return lambda token: " tok"

    def decode(self, tokens: list[int]) -> str:
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        return {WORD: b" tok", END: b""}.get(token, array("I", [token]).tobytes())

    def compile_grammar(self, lark: str) -> Callable[[], Grammar]:
        raise ValueError("a simulated server has no model to constrain")
