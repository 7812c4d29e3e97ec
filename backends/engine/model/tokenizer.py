"""A model's own tokenizer and chat template."""

from array import array
from collections.abc import Callable
from inspect import signature
from typing import Any

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from backends.engine.chat.conversation import Conversation
from backends.engine.chat.formats import ChatFormat
from backends.engine.model.grammars import Grammars
from backends.engine.sequence import Grammar

# Enough of the prompt for a decoder to know whether the answer opens with a space.
_CONTEXT_TOKENS = 4


class ModelTokenizer:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        self._tokenizer = tokenizer
        self.vocab_size: int = model.config.vocab_size
        listed = model.generation_config.eos_token_id
        ends = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        self.end_tokens = frozenset(token for token in ends if token is not None)
        added = tokenizer.get_added_vocab()
        self.chat_format = ChatFormat.detect(_template_for_tools(tokenizer), added)
        self._grammars = Grammars(tokenizer, self.vocab_size, self.end_tokens)

    def encode(self, text: str, add_special_tokens: bool = True) -> "array[int]":
        tokens = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return array("I", tokens)

    def render_chat(self, conversation: Conversation) -> str:
        render = self._tokenizer.apply_chat_template
        if not self._tokenizer.chat_template:
            raise ValueError("this model has no chat template; use /v1/completions")
        # A client may set the template's variables, but not swap the template.
        for name in conversation.template_variables.keys() & signature(render).parameters.keys():
            raise ValueError(f"chat_template_kwargs may not set `{name}`")
        try:
            text: str = render(
                conversation.messages,
                tools=conversation.tools or None,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                tokenize=False,
                **conversation.template_variables,
            )
        except (TemplateError, TypeError, RecursionError) as error:
            raise ValueError(f"the model's chat template refused them: {error}") from None
        return text

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        return self._grammars.vocabulary().decode_bytes([token])

    def compile_grammar(self, lark: str) -> Callable[[], Grammar]:
        return self._grammars.compile(lark)

    def decoder(self, prompt: "array[int]") -> Callable[[int], str]:
        backend, context = self._tokenizer.backend_tokenizer, prompt[-_CONTEXT_TOKENS:].tolist()
        if backend.decode(context).endswith("\N{REPLACEMENT CHARACTER}"):
            context = []  # or the stream would take it for part of the answer
        stream = DecodeStream(context, skip_special_tokens=True)

        def decode(token: int) -> str:
            nonlocal stream
            try:
                return stream.step(backend, token) or ""
            # the library's error has no type; a stray byte changed how earlier ones decode
            except Exception:
                stream = DecodeStream(skip_special_tokens=True)
                return stream.step(backend, token) or ""

        return decode


def _template_for_tools(tokenizer: Any) -> str:
    """The chat template for requests with tools, as some models have several templates."""
    return str(tokenizer.get_chat_template(tools=[])) if tokenizer.chat_template else ""
