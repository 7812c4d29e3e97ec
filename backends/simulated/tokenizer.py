"""Four bytes are one token, so equal text gives equal tokens at no cost."""

from array import array
from collections.abc import Callable, Mapping

BYTES_PER_TOKEN = 4
WORD, END = 0, 1


class ByteTokenizer:
    vocab_size = 2**32
    end_tokens = frozenset({END})

    def encode(self, text: str) -> "array[int]":
        data = text.encode()
        return array("I", data + b" " * (-len(data) % BYTES_PER_TOKEN))

    def encode_chat(
        self, messages: list[dict[str, str]], template_options: Mapping[str, object]
    ) -> "array[int]":
        return self.encode("".join(message["content"] for message in messages))

    def decoder(self, prompt: "array[int]") -> Callable[[int], str]:
        return lambda token: " tok"
