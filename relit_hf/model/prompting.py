"""The prompt format and the labels of a model."""

from typing import Any

import torch
from torch import Tensor

from ..text.choices import Choices
from ..text.text_format import TextFormat


class PromptMixin:
    """Exposes the prompt format, the end tokens and the labels of the active adapter."""

    def get_text_format(self: Any, with_context: bool = False) -> TextFormat:
        """Build the converter between text and this adapter's tokens.

        Args:
            with_context: Whether the default template has a context. An adapter's `prompt_template` overrides it.

        Returns:
            The `TextFormat`.
        """
        return self.model.get_text_format(with_context, self.end_token_ids)

    def format_prompt(self: Any, question: str, context: str | None = "") -> str:
        """Format a prompt as in training.

        Args:
            question: The question or, for a chat adapter, the user's message.
            context: The text that the question refers to.

        Returns:
            The text to pass to the tokenizer or to `pipeline`.
        """
        text_format = self.model.get_text_format(bool(context))
        return text_format.strip_duplicate_bos(text_format.format_prompt(question, context or ""))

    @property
    def end_token_ids(self: Any) -> list[int]:
        """The tokens that end an answer. Training appends the first."""
        configured_ids = self.generation_config.eos_token_id
        configured_ids = configured_ids if isinstance(configured_ids, list) else [configured_ids]
        candidate_ids = dict.fromkeys([getattr(self.tokenizer, "eos_token_id", None), *configured_ids])
        if not (token_ids := [token_id for token_id in candidate_ids if token_id is not None]):
            raise ValueError("Neither the tokenizer nor the generation config has an end token (eos_token_id).")
        return token_ids

    def get_choices(self: Any, texts: list[str] | None = None) -> Choices | None:
        """Validate and tokenize the allowed answers.

        Args:
            texts: The allowed answers. The default is the adapter's labels.

        Returns:
            The `Choices`, or None if there are neither `texts` nor labels.
        """
        if texts is None and not self.config.answer_labels:
            return None
        return self.get_text_format().get_choices(texts, self.config.answer_token_ids)

    @property
    def answer_vocabulary(self: Any) -> Tensor | None:
        """The tokens that the adapter may generate, or None for all."""
        token_ids = self.config.answer_token_ids
        return None if token_ids is None else torch.tensor(token_ids, device=self.adapter.device)
