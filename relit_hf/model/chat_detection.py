"""Records that an adapter is trained on conversations, under trainers that pass only token ids to the model."""

from functools import lru_cache
from os.path import commonprefix
from typing import Any

from torch import Tensor

from ..text.prompts import CHAT
from .base_model import ReLITModel

USER_TEXT, ASSISTANT_TEXT = "UserPlaceholder", "AssistantPlaceholder"


def detect_chat_format(model: ReLITModel, input_ids: Tensor | None, output: Tensor) -> None:
    """If the first row is a conversation, switch to the chat format once a gradient flows through `output`."""
    config, tokenizer = model.config, model.tokenizer
    if not (model.is_training and output.requires_grad) or input_ids is None:
        return
    if config.prompt_template == CHAT or config.context_marker_ids or not getattr(tokenizer, "chat_template", None):
        return

    def switch_to_chat(_gradient: Tensor) -> None:
        config.prompt_template = CHAT
        config.answer_labels = config.answer_label_ids = config.answer_token_ids = None

    separator = _find_turn_separator(tokenizer, str(tokenizer.chat_template))
    # This also excludes an empty separator. A user's `prompt_template` may spell out the chat format.
    is_informative = separator not in _remove_whitespace(config.prompt_template or "")
    is_informative = is_informative and separator not in (tokenizer.eos_token, tokenizer.pad_token)
    if is_informative and separator in _remove_whitespace(tokenizer.decode(input_ids[0])):
        output.register_hook(switch_to_chat)


def detect_chat_format_in_base(model: ReLITModel, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
    """The forward hook for trainers, such as TRL's, that call the base model and apply the head themselves."""
    detect_chat_format(model, args[0] if args else kwargs.get("input_ids"), output[0])


@lru_cache(maxsize=4)
def _find_turn_separator(tokenizer: Any, _chat_template: str) -> str:
    """Return the text between a user's message and the reply, without whitespace. The template is a cache key."""
    messages = [{"role": "user", "content": USER_TEXT}, {"role": "assistant", "content": ASSISTANT_TEXT}]
    try:
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, tokenize=False)
        transcript = tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception:  # a chat template is a program, and can raise any exception
        return ""
    # Reasoning models open a thinking section in only one of the two.
    return _remove_whitespace(commonprefix([prompt, transcript]).partition(USER_TEXT)[2])  # noqa: RUF071


def _remove_whitespace(text: str) -> str:
    """Some tokenizers add or drop spaces next to special tokens when they decode."""
    return "".join(text.split())
