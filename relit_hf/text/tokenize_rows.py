"""Tokenize and pack rows. Questions that share a context are packed into one tree."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ..rows import Row, RowError, attribute_errors_to
from .prompts import find_marker_end
from .text_format import TextFormat
from .trees import IGNORE_INDEX, Branch, TokenTree, build_tree
from .words import attach_hints, attach_word_labels

# A context with more questions than this is repeated in several trees, so that rows stay short and batches varied.
MAX_QUESTIONS_PER_PACK, MAX_QUESTION_TOKENS_PER_PACK = 32, 512
MAX_CHARACTERS_PER_TOKEN = 200  # an upper bound on the average, used to reject a huge row before tokenizing it
TOKENIZER_BATCH_SIZE = 256


@dataclass(frozen=True, slots=True)
class Prompt:
    """One row's prompt in tokens."""

    index: int  # in the list of rows
    context: tuple[int, ...]  # up to the end of the marker; empty if the template has no context
    question: tuple[int, ...]  # the tokens after the marker

    def __len__(self) -> int:
        return len(self.context) + len(self.question)


@dataclass(frozen=True, slots=True)
class Pack:
    """A tree, and the rows packed into it."""

    tree: TokenTree
    row_indices: tuple[int, ...]
    output_counts: tuple[int, ...]  # how many of the tree's outputs belong to each of those rows, in order


BranchBuilder = Callable[[Prompt], list[Branch]]


def tokenize_prompts(text_format: TextFormat, rows: Sequence[Row]) -> Iterator[list[Prompt]]:
    """Yield the prompts of `rows`, grouped by context. Each context is tokenized once."""
    window = text_format.window
    for row in rows:
        length = len(row.context) + len(row.question) + len(row.answer or "")
        if window and length > min(MAX_CHARACTERS_PER_TOKEN * window, max(10**6, 12 * window)):
            raise RowError(row.number, f" has {length:,} characters, and the backbone's window holds {window} tokens.")
    if not text_format.marker:
        for start in range(0, len(rows), TOKENIZER_BATCH_SIZE):
            token_ids = _tokenize_batch(text_format, rows[start : start + TOKENIZER_BATCH_SIZE])
            yield from ([Prompt(index, (), tuple(ids))] for index, ids in enumerate(token_ids, start))
        return

    marker_ids = text_format.marker_ids or text_format.find_marker_ids()

    def strip_context(ids: list[int]) -> tuple[int, ...]:
        return tuple(ids[find_marker_end(ids, marker_ids) or len(ids) :])

    indices_by_context: dict[str, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        indices_by_context[row.context].append(index)
    remaining_groups = iter(indices_by_context.values())
    while groups := list(islice(remaining_groups, TOKENIZER_BATCH_SIZE)):
        first_prompts = _tokenize_batch(text_format, [rows[group[0]] for group in groups])
        # Tokens do not merge across the marker, so a question has the same tokens after a placeholder context.
        numbers = {rows[index].question: rows[index].number for group in groups for index in group}
        placeholder_rows = [Row(number, question, "So.") for question, number in numbers.items()]
        ids_by_question = dict(
            zip(numbers, map(strip_context, _tokenize_batch(text_format, placeholder_rows)), strict=True)
        )
        for group, prompt_ids in zip(groups, first_prompts, strict=True):
            first_question_ids = strip_context(prompt_ids)
            for index in group:
                question_ids = ids_by_question[rows[index].question]
                if not question_ids or (index == group[0] and question_ids != first_question_ids):
                    raise RowError(
                        rows[index].number,
                        f": the marker {text_format.marker!r} does not keep its tokens in this prompt, or also occurs "
                        "before the context. Choose another prompt_template.",
                    )
            context_ids = tuple(prompt_ids[: -len(first_question_ids)])
            yield [Prompt(index, context_ids, ids_by_question[rows[index].question]) for index in group]


def _tokenize_batch(text_format: TextFormat, rows: Sequence[Row]) -> list[list[int]]:
    prompts = [_format_prompt(text_format, row) for row in rows]
    try:
        return text_format.tokenize(prompts)
    except ValueError:
        for row, prompt in zip(rows, prompts, strict=True):  # identify the row that caused it
            with attribute_errors_to(row):
                text_format.tokenize([prompt])
        raise


def _format_prompt(text_format: TextFormat, row: Row) -> str:
    if text_format.is_chat:
        return _format_chat(text_format, row, _get_messages(row))
    with attribute_errors_to(row):
        if row.messages is not None:
            raise ValueError(f"This is a conversation, and the adapter's prompts are {text_format.template!r}.")
        return text_format.format_prompt(row.question, row.context)


def _get_messages(row: Row) -> Sequence[Any]:
    return row.messages or [{"role": "user", "content": f"{row.context.strip()}\n\n{row.question.strip()}".strip()}]


def _format_chat(text_format: TextFormat, row: Row, messages: Sequence[Any], add_generation_prompt: bool = True) -> str:
    try:
        return text_format.format_chat(messages, add_generation_prompt)
    except Exception as error:  # a chat template is a program, and can raise any exception
        raise RowError(row.number, f": the chat template rejected the messages: {error}") from None


def validate_row_length(text_format: TextFormat, row: Row, length: int) -> None:
    if text_format.window is not None and length > text_format.window:
        raise RowError(row.number, f" has {length} tokens, and the backbone's window holds {text_format.window}.")


def pack_rows(text_format: TextFormat, rows: Sequence[Row], build_branches: BranchBuilder) -> list[Pack]:
    """Assign each row to exactly one pack, as the branches that `build_branches` returns for its prompt."""
    pack_group = _pack_separately if text_format.prompt_end_ids else _pack_with_shared_context
    groups = tokenize_prompts(text_format, rows)
    return [pack for prompts in groups for pack in pack_group(text_format, rows, prompts, build_branches)]


def _pack_with_shared_context(
    text_format: TextFormat, rows: Sequence[Row], prompts: Sequence[Prompt], build_branches: BranchBuilder
) -> Iterator[Pack]:
    context_ids, token_count = prompts[0].context, 0
    partitions: list[dict[int, list[Branch]]] = [{}]  # for each pack, the branches by row index
    for prompt in prompts:
        branches = build_branches(prompt)
        length = max(len(branch.tokens) for branch in branches)
        validate_row_length(text_format, rows[prompt.index], len(context_ids) + length)
        is_full = len(partitions[-1]) == MAX_QUESTIONS_PER_PACK or token_count + length > MAX_QUESTION_TOKENS_PER_PACK
        if partitions[-1] and is_full:
            partitions.append({})
            token_count = 0
        partitions[-1][prompt.index] = branches
        token_count += length
    context_length = len(context_ids) if text_format.marker_ids else 0
    sentence_ids = text_format.get_sentence_ids(context_ids)
    for partition in partitions:
        tree = build_tree(context_ids, list(chain.from_iterable(partition.values())), context_length, sentence_ids)
        yield Pack(tree, tuple(partition), tuple(map(_count_outputs, partition.values())))


def _pack_separately(
    text_format: TextFormat, rows: Sequence[Row], prompts: Sequence[Prompt], build_branches: BranchBuilder
) -> Iterator[Pack]:
    """In the link block, the context's states depend on the question, so questions cannot share a tree."""
    context_ids, context_words, label_indices = prompts[0].context, None, text_format.hint_indices
    for prompt in prompts:
        row, branches, prompt_ids = rows[prompt.index], build_branches(prompt), [*context_ids, *prompt.question]
        validate_row_length(text_format, row, len(context_ids) + max(len(branch.tokens) for branch in branches))
        with attribute_errors_to(row):
            context_words = text_format.find_context_words(context_ids) if context_words is None else context_words
            length = text_format.get_context_length(prompt_ids)
            words = text_format.find_prompt_words(prompt_ids[:length], context_words)
            hints = {phrase: label_indices[label] for phrase, label in row.hints if label in label_indices}
            if words is not None and hints:
                words = attach_hints(words, hints, text_format.stemmer)
            elif words is not None and row.word_labels:
                words = attach_word_labels(words, [label_indices.get(label, -1) for label in row.word_labels])
        yield Pack(build_tree(context_ids, branches, length, words=words), (prompt.index,), (_count_outputs(branches),))


def _count_outputs(branches: Sequence[Branch]) -> int:
    return sum(len(branch.outputs) for branch in branches)


def pack_with_answers(text_format: TextFormat, rows: Sequence[Row]) -> list[Pack]:
    """Pack `rows` with their answers as targets."""
    answers = [row.answer or "" for row in rows]
    if (choices := text_format.label_choices) is not None:
        return pack_rows(
            text_format, rows, lambda prompt: [choices.build_training_branch(prompt.question, answers[prompt.index])]
        )
    if text_format.is_chat:
        return pack_rows(text_format, rows, lambda prompt: _build_chat_branches(text_format, rows[prompt.index]))
    unique_answers, ids_by_answer = list(dict.fromkeys(answers)), {}
    for start in range(0, len(unique_answers), TOKENIZER_BATCH_SIZE):
        batch = unique_answers[start : start + TOKENIZER_BATCH_SIZE]
        for answer, ids in zip(batch, text_format.tokenize_answers(batch), strict=True):
            ids_by_answer[answer] = [*ids, text_format.end_ids[0]]
    return pack_rows(
        text_format, rows, lambda prompt: [_build_answer_branch(prompt.question, ids_by_answer[answers[prompt.index]])]
    )


def pack_without_answers(text_format: TextFormat, rows: Sequence[Row]) -> list[Pack]:
    """Pack `rows` with one output each, at the end of the prompt, and no target."""
    return pack_rows(
        text_format, rows, lambda prompt: [Branch(prompt.question, ((len(prompt.question) - 1, IGNORE_INDEX),))]
    )


def _build_answer_branch(prompt_ids: Sequence[int], answer_ids: Sequence[int]) -> Branch:
    """Return the branch in which every token of `answer_ids` is a target."""
    return Branch((*prompt_ids, *answer_ids[:-1]), tuple(enumerate(answer_ids, len(prompt_ids) - 1)))


def _build_chat_branches(text_format: TextFormat, row: Row) -> list[Branch]:
    """Return a branch for each assistant turn. They merge into one sequence unless the template edits earlier turns."""
    messages: list[Any] = [*_get_messages(row), {"role": "assistant", "content": row.answer}]
    end_ids, branches = text_format.end_ids, []
    for message_index, message in enumerate(messages):
        if message["role"] != "assistant" or not message_index:
            continue
        prompt = _format_chat(text_format, row, messages[:message_index])
        transcript = _format_chat(text_format, row, messages[: message_index + 1], add_generation_prompt=False)
        reply = transcript[len(prompt) :] if transcript.startswith(prompt) else text_format.escape(message["content"])
        prompt_ids, (reply_ids,) = text_format.tokenize_continuations(prompt, [reply])
        stop = next((index + 1 for index, token in enumerate(reply_ids) if token in end_ids), None)
        branches.append(_build_answer_branch(prompt_ids, reply_ids[:stop] if stop else [*reply_ids, end_ids[0]]))
    return branches
