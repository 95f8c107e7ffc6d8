"""`TextFormat`: converts text to an adapter's tokens and back, without the model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .choices import Choices
from .english import LEMMAS
from .labels import normalize_label
from .normalization import normalize_context, normalize_question
from .prompt_words import PromptWords
from .prompts import (
    CHAT,
    SLOT,
    ZERO_WIDTH_SPACE,
    build_plain_template,
    escape_marker,
    find_marker_end,
    get_context_marker,
    get_prompt_suffix,
)
from .sentences import normalize_layout
from .token_texts import compute_sentence_ids, decode_continuation, decode_tokens
from .words import LEMMAS_EXCEPT_NAMES

Messages = Sequence[Mapping[str, str]]

MAX_CHOICE_LENGTH = 4000  # the memory for a choice grows with the square of its tokens
MAX_TOTAL_CHOICE_LENGTH = 100_000


@dataclass(frozen=True)
class TextFormat:
    """Most fields mirror those of `ReLITConfig`, which describes them."""

    tokenizer: Any
    template: str
    end_ids: Sequence[int]  # the tokens that end an answer; training teaches the first
    window: int | None  # the maximum sequence length
    vocab_size: int  # the backbone's, which may be smaller than the tokenizer's
    marker_ids: Sequence[int] | None = None  # None if the context is read causally
    context_optional: bool = False
    sentences: bool = False
    keep_line_breaks: bool = False
    labels: Sequence[str] | None = None
    label_ids: Sequence[Sequence[int]] | None = None
    prompt_end_ids: Sequence[int] | None = None  # only with the link block
    stemmer: str | None = None
    hint_labels: Sequence[str] | None = None
    says_unsure: bool = False

    @classmethod
    def from_config(
        cls,
        config: Any,
        tokenizer: Any,
        with_context: bool,
        end_ids: Sequence[int],
        window: int | None,
        vocab_size: int,
    ) -> "TextFormat":
        """`config` has the fields of `ReLITConfig`."""
        return cls(
            tokenizer,
            config.prompt_template or build_plain_template(with_context, config.answer_cue),
            end_ids,
            window,
            vocab_size,
            marker_ids=config.context_marker_ids,
            context_optional=config.context_optional or not config.prompt_template,
            sentences=config.sentences,
            keep_line_breaks=config.keep_line_breaks,
            labels=config.answer_labels,
            label_ids=config.answer_label_ids,
            prompt_end_ids=config.prompt_end_ids,
            stemmer=config.stemmer,
            hint_labels=config.hint_labels,
            says_unsure=config.says_unsure,
        )

    def __post_init__(self) -> None:
        if self.tokenizer is None:
            raise ValueError("This model has no tokenizer. Pass one: get_relit_model(backbone, tokenizer=...).")
        if self.is_chat and not self.tokenizer.chat_template:
            raise ValueError("Rows of messages need a chat template, and this backbone's tokenizer has none.")

    @property
    def is_chat(self) -> bool:
        return self.template == CHAT

    @cached_property
    def marker(self) -> str:
        """The text that ends the context in a prompt, or "" if prompts have no context."""
        return get_context_marker(self.template)

    @property
    def reads_sentences(self) -> bool:
        return self.sentences and bool(self.marker_ids)

    @property
    def normalizes_text(self) -> bool:
        """Only the pretrained adapter does. A copy of its format with new labels for fine-tuning does not."""
        return self.says_unsure and "Unsure" in (self.labels or ())

    # From text to prompts

    def format_prompt(self, question: str, context: str = "") -> str:
        question, context = question.strip(), context.strip()
        if self.is_chat:
            return self.format_chat([{"role": "user", "content": f"{context}\n\n{question}".strip()}])
        if context and not self.marker:
            raise ValueError(f"This adapter was trained without contexts, as {self.template!r}, and was given one.")
        if self.marker and not context and not self.context_optional:
            raise ValueError(
                "This adapter was trained with a context for every question, and none was given. Pass one with "
                "--context or context=, or name its column with --columns context=NAME or columns=."
            )
        if self.normalizes_text:
            question, context = normalize_question(question), normalize_context(context)
        if self.reads_sentences:
            context = normalize_layout(context, self.keep_line_breaks)
            question = question if self.keep_line_breaks else " ".join(question.split())
        values = {"question": self.escape(question), "context": self.escape(context)}
        if self.marker:
            values["context"] = values["context"].replace(self.marker, escape_marker(self.marker))
        if self.prompt_end_ids:
            values["question"] = values["question"].replace(
                suffix := get_prompt_suffix(self.template), escape_marker(suffix)
            )
        return SLOT.sub(lambda slot: values[slot[1]], self.template)

    def format_chat(self, messages: Messages, add_generation_prompt: bool = True) -> str:
        turns = [{**turn, "content": self.escape(turn["content"])} for turn in messages]
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=add_generation_prompt)

    def strip_duplicate_bos(self, prompt: str) -> str:
        """A chat template may write a BOS token that a plain call of the tokenizer then adds again."""
        bos = self.tokenizer.bos_token
        if self.is_chat and bos and self.tokenizer.encode("So")[:1] == [self.tokenizer.bos_token_id]:
            return prompt.removeprefix(bos)
        return prompt

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        added_tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        tokens = sorted(
            {token for token in [*added_tokens, *self.tokenizer.all_special_tokens] if len(token) > 1}, key=len
        )
        return re.compile("|".join(map(re.escape, reversed(tokens))) or "(?!)")

    def escape(self, text: str) -> str:
        """Keep special tokens in a user's text from being read as such."""
        return self._special_tokens.sub(lambda match: escape_marker(match[0]), text)

    # From prompts to tokens, and back

    def tokenize(self, prompts: Sequence[str]) -> list[list[int]]:
        """The tokens that `pipeline` would give each prompt."""
        options = {"add_special_tokens": not self.is_chat, "return_attention_mask": False, "verbose": False}
        token_ids = self.tokenizer(list(prompts), **options)["input_ids"] if prompts else []
        if (max_token_id := max((max(ids, default=0) for ids in token_ids), default=0)) >= self.vocab_size:
            raise ValueError(
                f"The tokenizer has the token {self.tokenizer.decode([max_token_id])!r}, and the frozen backbone has "
                "no embedding for it. Leave added tokens out, or resize the backbone, save it and wrap that."
            )
        return token_ids

    def tokenize_answers(self, answers: Sequence[str]) -> list[list[int]]:
        """Each answer's tokens as they occur after a prompt."""
        prompt = self.format_prompt("?", "So." if self.marker else "")
        separator = "" if prompt[-1].isspace() or self.is_chat else " "
        return self.tokenize_continuations(prompt, [separator + self.escape(answer) for answer in answers])[1]

    def tokenize_continuations(self, prompt: str, texts: Sequence[str]) -> tuple[list[int], list[list[int]]]:
        """The tokens of `prompt`, and of each text after it. A text that merges with it is tokenized alone."""
        start, *joined = self.tokenize([prompt, *(prompt + text for text in texts)])
        return start, [
            ids[len(start) :] if ids[: len(start)] == start else self.tokenizer.encode(text, add_special_tokens=False)
            for ids, text in zip(joined, texts, strict=True)
        ]

    def decode_answer(self, token_ids: Sequence[int]) -> str:
        """An answer's text, with what `escape` did undone."""
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True).strip()
        for special in set(self._special_tokens.findall(text.replace(ZERO_WIDTH_SPACE, ""))):
            text = text.replace(escape_marker(special), special)
        return text

    def get_max_answer_length(self, prompt_length: int, limit: int) -> int:
        """The maximum number of answer tokens: `limit`, or the remainder of the window."""
        return limit if self.window is None else min(limit, max(1, self.window + 1 - prompt_length))

    # The context in a prompt's tokens

    def find_marker_ids(self) -> list[int]:
        return self._find_ids(self.marker, after="So.")

    def find_prompt_end_ids(self) -> list[int]:
        return self._find_ids(get_prompt_suffix(self.template), after="Why?", is_suffix=True)

    def _find_ids(self, marker: str, after: str, is_suffix: bool = False) -> list[int]:
        """The tokens of a part of the template, without any that merge with the text around it."""
        text = self.format_prompt("Why?", "So.")
        start = text.index(marker, text.index(after))
        stop = len(text) if is_suffix else start + len(marker)
        encoded = self.tokenizer(text, return_offsets_mapping=True)
        ids = [
            token
            for token, (first, last) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
            if last > first and start < last <= stop and not text[first:start].strip()
        ]
        if not ids or self.tokenizer.unk_token_id in ids:
            raise ValueError(
                f"The tokenizer has no tokens of its own for the marker {marker!r}. "
                "Choose another prompt_template, or set bidirectional_context=False."
            )
        return ids

    def find_template_ids(self) -> list[int]:
        """The tokens that every prompt has, with or without a period after its texts."""
        tokens = {
            token for ids in self.tokenize([self.format_prompt(text, text) for text in ("I", "I.")]) for token in ids
        }
        return sorted(token for token in tokens if self.tokenizer.decode([token]).strip() != "I")

    def get_context_length(self, token_ids: list[int]) -> int:
        """The number of leading tokens that are read in both directions: up to the marker's end, or the prompt's."""
        length = find_marker_end(token_ids, self.marker_ids) if self.marker_ids else 0
        if length and self.prompt_end_ids and not (length := find_marker_end(token_ids, self.prompt_end_ids, length)):
            raise ValueError(
                f"The link block reads a whole prompt of the form {self.template!r} at once, and one of these stops "
                "before its end. Build it with model.format_prompt(question, context)."
            )
        if length is None:
            raise ValueError(
                f"This adapter reads prompts of the form {self.template!r}, and one of these has no marker after its "
                "context. Build it with model.format_prompt(question, context)."
            )
        return length

    def get_sentence_ids(self, context_ids: Sequence[int]) -> np.ndarray | None:
        """The sentence of each token up to the end of the marker. None unless the adapter reads by sentence."""
        if not self.reads_sentences or self.prompt_end_ids:
            return None
        return compute_sentence_ids(*self.decode_context(context_ids))

    def find_marker_end(self, prompt_ids: Sequence[int]) -> int:
        return find_marker_end(list(prompt_ids), self.marker_ids or ()) or 0

    @cached_property
    def _prompt_words(self) -> PromptWords:
        keeps_names = self.normalizes_text and self.stemmer == LEMMAS
        return PromptWords(self.template, LEMMAS_EXCEPT_NAMES if keeps_names else self.stemmer)

    def find_context_words(self, context_ids: Sequence[int]) -> np.ndarray:
        """The words in the tokens up to the end of the marker."""
        return self._prompt_words.find_context_words(*self.decode_context(context_ids))

    def find_prompt_words(
        self, prompt_ids: Sequence[int], context_words: np.ndarray | None = None
    ) -> np.ndarray | None:
        """The words of a prompt, whose `context_words` may be precomputed. None unless the adapter has links."""
        if not self.prompt_end_ids:
            return None
        marker_end = self.find_marker_end(prompt_ids)
        context = self.find_context_words(prompt_ids[:marker_end]) if context_words is None else context_words
        return self._prompt_words.append_question_words(
            context, marker_end, self.decode_tokens(prompt_ids[marker_end:])
        )

    def decode_context(self, context_ids: Sequence[int]) -> tuple[list[str], int, int]:
        """Each token's text, and the context's character offsets, so that the template cannot affect its sentences."""
        token_texts = self.decode_tokens(context_ids)
        text, (prefix, _, separator, *_) = "".join(token_texts), SLOT.split(self.template)
        start = text.index(prefix.strip()) + len(prefix.strip()) if prefix.strip() in text else 0
        marker = "".join(token_texts[-len(self.marker_ids or ()) :]).strip()
        stop = text.rfind(separator[: separator.rfind(marker)] + marker, start)
        return token_texts, start, len(text) if stop < 0 else stop

    def decode_tokens(self, token_ids: Sequence[int]) -> list[str]:
        return decode_tokens(self.tokenizer, token_ids)

    def decode_continuation(self, token_ids: Sequence[int]) -> str:
        return decode_continuation(self.tokenizer, token_ids)

    # Labels

    @cached_property
    def label_choices(self) -> Choices | None:
        return Choices(self.labels, self.label_ids or [], self.end_ids[0]) if self.labels else None

    @cached_property
    def hint_indices(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.hint_labels or ())}

    @cached_property
    def _label_by_spelling(self) -> dict[str, str]:
        return {normalize_label(label): label for label in self.labels or []}

    def find_label(self, answer: str) -> str | None:
        """The label that `answer` spells, if any."""
        return answer if answer in (self.labels or ()) else self._label_by_spelling.get(normalize_label(answer))

    def get_choices(self, texts: list[str] | None, trained_ids: Sequence[int] | None) -> Choices | None:
        """The choices `texts`, or without them the labels, if any. `trained_ids` are the tokens that can be scored."""
        if texts is None:
            return self.label_choices
        if isinstance(texts, str) or not all(isinstance(text, str) and text.strip() for text in texts):
            raise ValueError(f"choices must be a list of texts, none of them empty, not {texts!r}.")
        if sum(map(len, texts)) > MAX_TOTAL_CHOICE_LENGTH or max(map(len, texts), default=0) > MAX_CHOICE_LENGTH:
            raise ValueError(
                f"A choice may have {MAX_CHOICE_LENGTH:,} characters, and all {MAX_TOTAL_CHOICE_LENGTH:,}."
            )
        if self.labels and (unknown_texts := [text for text in texts if self.find_label(text.strip()) is None]):
            raise ValueError(
                f"The adapter learned the labels {self.labels} only, so it cannot score {unknown_texts[0]!r}."
            )
        if self.labels:
            ids_by_label = dict(zip(self.labels, self.label_ids or (), strict=True))
            return Choices(
                texts, [ids_by_label[self.find_label(text.strip()) or ""] for text in texts], self.end_ids[0]
            )
        token_ids = self.tokenize_answers([text.strip() for text in texts])
        for text, ids in zip(texts, token_ids, strict=True):
            if not set(ids) <= set(trained_ids or ids):
                raise ValueError(f"The adapter cannot score {text!r}: no training answer had all of its tokens.")
        return Choices(texts, token_ids, self.end_ids[0])
