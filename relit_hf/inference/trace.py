"""`trace`: the prediction after each thinking step, as a table or a figure."""

import html
from dataclasses import dataclass
from typing import Any

import torch

from ..blocks.links.word_trace import WordTrace
from ..blocks.schedule import get_answer_steps
from ..model.outputs import ThinkingTrace
from ..modeling_relit import ReLITForCausalLM
from ..options import ThinkingOptions

BAR_WIDTH = 20
UNCONVERGED_WARNING = "The state did not converge within the step limit, so this answer may be wrong."


@dataclass
class Trace:
    """The thinking steps of one answer. Print it, or call `figure()`.

    `thoughts` has no batch axis, and `leading[token][step]` maps the top candidates' texts to their probabilities.
    """

    question: str
    answer: str
    tokens: list[str]
    leading: list[list[dict[str, float]]]
    thoughts: ThinkingTrace
    answer_steps: tuple[int, ...]  # the steps at which a token may halt
    words: WordTrace | None = None  # from the link block
    settled: bool = True  # False if the link block did not converge

    @property
    def hardest_token(self) -> int:
        """The index of the token that took the most steps; among ties, the one with the lowest mean probability."""
        uncertainty = 1 - self.thoughts.answer_probabilities.mean(1)
        return int((self.thoughts.steps + uncertainty).argmax())

    def figure(self, token: int | None = None) -> Any:
        """Plot the steps of one token.

        Args:
            token: the token's index in the answer; by default the one that took the most steps.

        Returns:
            A Matplotlib figure.
        """
        from .figures import TokenTrace, plot_trace  # Matplotlib is slow to import

        token, thoughts = self.hardest_token if token is None else token, self.thoughts
        halt_probabilities = thoughts.halt_probabilities
        token_thoughts = TokenTrace(
            index=token,
            guesses=self.leading[token],
            answer_probabilities=thoughts.answer_probabilities[token].tolist(),
            halt_probabilities={}
            if halt_probabilities is None or self.words
            else {step: float(halt_probabilities[token, step - 1]) for step in self.answer_steps},
            y=thoughts.y[token].float().cpu().numpy(),
        )
        words = self.words.get_highlighted_words() if self.words else {}
        highlighted = {word: influence for word, (_, influence) in words.items()}
        return plot_trace(self.question, self.answer, self.tokens, thoughts.steps.tolist(), token_thoughts, highlighted)

    def __str__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        """The representation in a notebook."""
        return f"<pre>{html.escape(self.text())}</pre>{self.words.html() if self.words else ''}"

    def text(self, color: bool = False) -> str:
        """The table of steps, with ANSI colors if `color`."""
        token, thoughts = self.hardest_token, self.thoughts
        lines = [f"Answer: {self.answer}", *([] if self.settled else [UNCONVERGED_WARNING]), ""]
        highlighted = self.words.get_highlighted_words() if self.words else {}
        if self.words:
            lines += ["The step at which the question reaches each word:", self.words.to_text(color), ""]
        if len(self.tokens) > 1:
            token_steps = (f"{text}[{int(steps)}]" for text, steps in zip(self.tokens, thoughts.steps, strict=True))
            lines += [f"Steps for each token: {' '.join(token_steps)}", "", f"Token {token + 1}, {self.tokens[token]}:"]
        lines.append(f"step  {'the answer':<{BAR_WIDTH}}    halt  y moved  z moved  leading answers")
        for step_index, candidates in enumerate(self.leading[token]):
            bar = "#" * round(BAR_WIDTH * float(thoughts.answer_probabilities[token, step_index]))
            halt_probabilities = thoughts.halt_probabilities
            halt = "     -"
            if halt_probabilities is not None and step_index + 1 in self.answer_steps:
                halt = f"{halt_probabilities[token, step_index]:6.1%}"
            deltas = f"{thoughts.y_change[token, step_index]:7.2f}  {thoughts.z_change[token, step_index]:7.2f}"
            answers = ", ".join(f"{text} {probability:.0%}" for text, probability in list(candidates.items())[:3])
            suffix = "  <- answered" if step_index + 1 == thoughts.steps[token] else ""
            if new_words := [word for word, (step, _) in highlighted.items() if step == step_index + 1]:
                suffix = f"  * {' '.join(new_words[:8])}{' …' * (len(new_words) > 8)}{suffix}"
            lines.append(f"{step_index + 1:>4}  {bar:<{BAR_WIDTH}}  {halt}  {deltas}  {answers}{suffix}")
        return "\n".join(lines)


def trace(
    model: ReLITForCausalLM,
    question: str,
    context: str | None = "",
    *,
    choices: list[str] | None = None,
    max_new_tokens: int | None = None,
    thinking_steps: int | None = None,
    halt_threshold: float | None = None,
) -> Trace:
    """Answer `question` greedily, and record the prediction after every thinking step.

    Args:
        model: the adapter.
        question: the text of the question.
        context: the text that the question refers to.
        choices: the allowed answers; by default the adapter's labels, if it has any.
        max_new_tokens: the maximum answer length; by default `config.max_answer_tokens`.
        thinking_steps: run exactly this many steps, or at most this many if `halt_threshold` is given.
        halt_threshold: a token stops thinking once its halting score reaches this.

    Returns:
        A `Trace`. Print it, or call its `figure()`.
    """
    if not question.strip():
        raise ValueError("The question is empty.")
    text_format, choice_set = model.get_text_format(bool(context)), model.get_choices(choices)
    input_ids = torch.tensor(
        text_format.tokenize([text_format.format_prompt(question, context or "")]), device=model.device
    )
    max_length = model.config.max_answer_tokens if max_new_tokens is None else max_new_tokens
    output = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=text_format.get_max_answer_length(input_ids.shape[1], max_length),
        choices=choices,
        thinking_steps=thinking_steps,
        halt_threshold=halt_threshold,
        output_thoughts=True,
        output_steps=True,
        **model.greedy_options,
    )
    generated = output.sequences[0, input_ids.shape[1] :].tolist()
    # Among choices, the tokens after the last fork are forced, so they are not traced.
    token_count = len(generated)
    if choice_set is not None:
        is_fork = [len(choice_set.get_allowed_tokens(generated[:index])) > 1 for index in range(token_count)]
        token_count -= is_fork[::-1].index(True)
    thoughts = output.thoughts[0, :token_count]

    def describe_token(token: int, index: int) -> str:
        prefix = (*generated[:index], token)
        if choice_set is not None:
            pairs = zip(choice_set.texts, choice_set.sequences, strict=True)
            matches = [text for text, sequence in pairs if sequence[: index + 1] == prefix]
            if len(matches) == 1:
                return matches[0]
        text = "<end>" if token in text_format.end_ids else model.tokenizer.decode([token])
        return text.strip() if text.isprintable() and text.strip() else repr(text)

    def merge_candidates(index: int, tokens: list[int], probabilities: list[float]) -> dict[str, float]:
        candidates: dict[str, float] = {}
        for token, probability in zip(tokens, probabilities, strict=True):
            candidates[describe_token(token, index)] = candidates.get(describe_token(token, index), 0.0) + probability
        return candidates

    leading = [
        [merge_candidates(index, *step) for step in zip(tokens, probabilities, strict=True)]
        for index, (tokens, probabilities) in enumerate(
            zip(thoughts.top_tokens.tolist(), thoughts.top_probabilities.tolist(), strict=True)
        )
    ]
    with torch.no_grad():
        first_step, _ = model.model.run_adapter(input_ids, thinking=ThinkingOptions(thinking_steps=1), use_cache=False)
        word_trace = model.adapter.trace_words(first_step, text_format, input_ids[0].tolist(), int(thoughts.steps[0]))
    token_texts = [describe_token(token, index) for index, token in enumerate(generated[:token_count])]
    return Trace(
        question,
        text_format.decode_answer(generated),
        token_texts,
        leading,
        thoughts,
        get_answer_steps(model.config, len(leading[0])),
        word_trace,
        output.settled is None or bool(output.settled[0]),
    )
