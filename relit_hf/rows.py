"""Convert records with arbitrary column names to `Row`s, and split off validation rows."""

import os
import random
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby, islice, repeat
from typing import Any

from .parsing import (
    cell_to_text,
    is_blank,
    is_list,
    parse_chat,
    parse_choices,
    parse_hints,
    parse_messages,
    strip_trailing_zero,
)

# The column names of each role, in tiers of decreasing priority. Two matches within a tier are ambiguous.
ROLES: dict[str, list[tuple[str, ...]]] = {
    "context": [("context", "premise", "theory")],
    "question": [("question", "hypothesis", "prompt", "input")],
    "answer": [("answer", "label", "completion", "ideal"), ("answerkey",)],
    "messages": [("messages",)],
    "hints": [("hints",)],
    "choices": [("choices",), ("options",)],
}
# In a sentence-pair data set, the second text is the question and the first is the context.
TEXT_PAIRS = {"sentence2": "sentence1", "text2": "text1", "text_b": "text_a", "question2": "question1"}
# These names are often metadata, so they apply only to a required role that has no column yet.
FALLBACK_ROLES: dict[str, list[tuple[str, ...]]] = {
    "question": [
        ("text", "sentence", "query", *TEXT_PAIRS),
        ("utterance", "review", "tweet", "comment", "content", "message"),
    ],
    "answer": [("labels", "gold_label", "target", "output", "response"), ("category", "class", "intent", "sentiment")],
}
# An unused column with one of these names may or may not be the context, so it requires an explicit mapping.
CONTEXT_CANDIDATES = ("passage", "paragraph", "story", "article", "document", "background", "facts", "rules", "input")
SPREADSHEET_BOOLEANS = {"TRUE": "True", "FALSE": "False"}
NUMBER = re.compile(r"-?\d+(\.\d+)?")
MAX_STREAMED_ROWS = 1_000_000  # rows are kept in memory, and a stream may be infinite


class RowError(ValueError):
    """An error in one row, which does not affect the other rows. `problem` is the text after "Row N"."""

    extra_columns: tuple[tuple[str, Any], ...] = ()  # as in `Row`

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(number, problem)
        self.number, self.problem = number, problem

    def __str__(self) -> str:
        return f"Row {self.number}{self.problem}"


class ColumnError(ValueError):
    """The columns cannot be assigned to roles. `problem` is the message without the advice on mapping columns."""

    def __init__(self, problem: str, advice: str) -> None:
        super().__init__(problem, advice)
        self.problem, self.advice = problem, advice

    def __str__(self) -> str:
        return f"{self.problem} {self.advice}"


@dataclass(frozen=True, slots=True)
class Row:
    """One example, as text.

    Args:
        number: The 1-based index of the row in its source.
        question: The question or, in a conversation, the last user message.
        context: The text that the question refers to.
        answer: The expected answer, if known.
        messages: The messages of a conversation, without the final answer.
        group: The value of the `group_by` column.
        hints: Auxiliary labels, as (phrase of the context, label) pairs.
        choices: The only answers allowed for this row.
        choice_keys: The names of the choices in the source, such as A and B.
        word_labels: An alternative to `hints`: one label for each word of the context and the question.
        extra_columns: The (name, cell) pairs of the columns that are not model inputs. Only `stream_rows` sets it.
    """

    number: int
    question: str
    context: str = ""
    answer: str | None = None
    messages: tuple[dict[str, str], ...] | None = None
    group: str | None = None
    hints: tuple[tuple[str, str], ...] = ()
    choices: tuple[str, ...] = ()
    choice_keys: tuple[str, ...] = ()
    word_labels: tuple[str, ...] = ()
    extra_columns: tuple[tuple[str, Any], ...] = field(default=(), compare=False)


@contextmanager
def attribute_errors_to(row: Row) -> Iterator[None]:
    """Re-raise a `ValueError` as a `RowError` with the number of `row`."""
    try:
        yield
    except ValueError as error:
        raise RowError(row.number, f": {error}") from None


def to_rows(
    data: Any, columns: Mapping[str, str] | None = None, *, need_answers: bool = True, group_by: str | None = None
) -> list[Row]:
    """Convert a data set to rows of text. Empty records are skipped, and an invalid one raises `RowError`.

    Args:
        data: A `datasets.Dataset`, a DataFrame, or an iterable of dicts, questions or `Row`s.
        columns: Maps `context`, `question`, `answer`, `messages`, `hints` or `choices` to a column name, or to `""`
            for no column. Other roles are assigned by column name.
        need_answers: Whether every row must have an answer.
        group_by: The column that fills `Row.group`.

    Returns:
        The rows, in the order of `data`.
    """
    if isinstance(data, str | bytes | os.PathLike | Mapping) or not isinstance(data, Iterable):
        raise ValueError(f"Expected one data set, a DataFrame or a list of rows, but got a {type(data).__name__}.")
    table, rows = _Table(data), []
    for row in table.rows or _parse_table(table, columns or {}, need_answers, group_by):
        if isinstance(row, RowError):
            raise row
        _validate_row(row, need_answers)
        rows.append(row)
    if not rows:
        raise ValueError("The data has no rows.")
    if table.rows:
        return rows
    if need_answers:
        rows = _resolve_choice_answers(rows)
    # pandas writes integers as 1.0. Among non-numeric answers, "1.0" is more likely a version and is preserved.
    if all(not row.choices and NUMBER.fullmatch(row.answer) for row in rows if row.answer):
        rows = [
            replace(row, answer=strip_trailing_zero(row.answer)) if row.answer and "." in row.answer else row
            for row in rows
        ]
    return rows


def stream_rows(
    records: Iterable[Any], columns: Mapping[str, str] | None, chunk_size: int
) -> Iterator[list[Row | RowError]]:
    """Convert `records` in chunks, without answers. An invalid record, or a parse error, becomes a `RowError`.

    Roles are assigned from each record's own keys, so one record never changes how another is read. `ColumnError` is
    raised only if no record of the first chunk has usable columns.
    """
    mapping = {**(columns or {}), "answer": ""}
    numbered_records, is_first_chunk = enumerate(records, 1), True
    while chunk := list(islice(numbered_records, chunk_size)):
        rows: list[Row | RowError] = []
        column_errors = []
        for _, group in groupby(chunk, lambda pair: isinstance(pair[1], Mapping) and tuple(pair[1])):
            numbers, group_records = zip(*group, strict=True)
            try:
                rows += _parse_uniform_records(group_records, mapping, numbers[0])
            except ColumnError as error:
                column_errors.append(error)
                for number, record in zip(numbers, group_records, strict=True):
                    rows.append(_attach_extra_columns(RowError(number, f": {error.problem}"), record))
        if is_first_chunk and columns:  # a misspelled name must not count as a blank cell in every record
            table = _Table([record for _, record in chunk if isinstance(record, Mapping)])
            for role, name in columns.items():
                if name and table.names and role != "answer":
                    table.find_column(name, _format_mapping_advice(role))
        if is_first_chunk and column_errors and not any(isinstance(row, Row) for row in rows):
            raise column_errors[0]
        yield rows
        is_first_chunk = False


def _parse_uniform_records(
    records: Sequence[Any], columns: Mapping[str, str], first_number: int
) -> Iterator[Row | RowError]:
    """Convert consecutive records that have the same keys, or of which none is a mapping."""
    if not isinstance(records[0], Mapping):
        for number, record in enumerate(records, first_number):
            problem = record if isinstance(record, ValueError) else f"expected an object, but got {record!r:.40}"
            yield RowError(number, f": {problem}.")
        return
    if not (table := _Table(records)).names:
        return
    present_names = set(map(_normalize_name, table.names))
    table.names += [name for name in columns.values() if name and _normalize_name(name) not in present_names]
    roles = _assign_roles(table, columns, need_answers=False)
    input_names = [roles.get(role) for role in ("context", "question", "messages")]
    for row in _parse_table(table, columns, False, None, first_number):
        yield _attach_extra_columns(row, records[row.number - first_number], input_names)


def _attach_extra_columns(
    row: Row | RowError, record: Mapping[str, Any], input_names: Sequence[Any] = ()
) -> Row | RowError:
    extra_columns = tuple((name, cell) for name, cell in record.items() if name not in input_names)
    if isinstance(row, Row):
        return replace(row, extra_columns=extra_columns) if extra_columns else row
    row.extra_columns = extra_columns
    return row


def hold_out(
    rows: Sequence[Row], fraction: float = 0.05, max_rows: int = 1000, seed: int = 0
) -> tuple[list[Row], list[Row]]:
    """Split off validation rows. Rows that share a context stay in the same split.

    Args:
        rows: The rows to split. With fewer than 20, none is held out.
        fraction: The approximate validation fraction. Small data sets use up to 15%, until that makes 50 rows.
        max_rows: The maximum number of validation rows.
        seed: The seed that selects the contexts.

    Returns:
        The training rows and the validation rows, each in the order of `rows`.
    """
    if not 0 <= fraction < 1 or max_rows < 0:
        raise ValueError(f"Expected 0 <= fraction < 1 and max_rows >= 0, but got {fraction=} and {max_rows=}.")
    if len(rows) < 20 or not fraction:
        return list(rows), []
    target_count = min(max_rows, round(max(fraction * len(rows), min(0.15 * len(rows), 50))))
    indices = _sample_groups(_compute_context_keys(rows), target_count, max_rows, seed)
    indices = indices or _sample_groups([row.question for row in rows], target_count, max_rows, seed)
    return [row for index, row in enumerate(rows) if index not in indices], [rows[index] for index in sorted(indices)]


def _compute_context_keys(rows: Sequence[Row]) -> list[str]:
    """Union-find keys, equal for rows that share a context or where one's question is the other's context."""
    parents = {row.context: row.context for row in rows if row.context}

    def find_root(text: str) -> str:
        while parents.get(text, text) != text:
            parents[text] = parents[parents[text]]
            text = parents[text]
        return text

    for row in rows:
        if row.context and row.question in parents:
            parents[find_root(row.question)] = find_root(row.context)
    return [find_root(row.context or row.question) for row in rows]


def _sample_groups(keys: list[str], target_count: int, max_rows: int, seed: int) -> set[int]:
    """Sample about `target_count` indices in complete groups of equal keys; none if the groups are too large."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    groups = list(indices_by_key.values())
    if len(groups) < 4:
        return set()
    random.Random(seed).shuffle(groups)
    indices: set[int] = set()
    # The second limit is for data in which every group is larger than `target_count`.
    for limit in (1.25 * target_count, max(2 * target_count, len(keys) / 4)):
        for group in groups:
            if len(indices) < target_count and len(indices) + len(group) <= min(limit, max_rows, len(keys) - 1):
                indices.update(group)
        if len(indices) >= target_count / 2:
            return indices
    return set()


class _Table:
    """Column-wise access to any accepted input, so that repeated contexts are never all in memory at once."""

    def __init__(self, data: Any) -> None:
        self.features = (getattr(data, "features", None) if hasattr(data, "column_names") else None) or {}
        self.rows: list[Row] = []
        # A transform can change a data set's columns, so a transformed data set is read as plain records.
        if hasattr(data, "cache_files") and data.format["type"] != "custom":
            self.data, self.names = data.with_format(None), list(data.column_names)
        elif _is_data_frame(data):
            self.data, self.names = data, list(data.columns)
        else:
            self.data = []
            self._collect_records(data)
            self.names = list(dict.fromkeys(name for record in self.data for name in record))

    def _collect_records(self, items: Iterable[Any]) -> None:
        interned_texts: dict[str, str] = {}

        def intern_cell(cell: Any) -> Any:
            return interned_texts.setdefault(cell, cell) if isinstance(cell, str) else cell

        for number, item in enumerate(items, 1):
            if number > MAX_STREAMED_ROWS and not isinstance(items, Sized):
                raise ValueError(f"The stream has over {MAX_STREAMED_ROWS:,} rows. Pass a part of it, or a list.")
            if isinstance(item, Row):
                self.rows.append(item)
            elif isinstance(item, Mapping):
                self.data.append({name: intern_cell(cell) for name, cell in item.items()})
            elif isinstance(item, str):
                self.data.append({"question": item})
            else:
                raise RowError(number, f": expected a dict or a question, but got a {type(item).__name__}.")
            if self.rows and self.data:
                raise RowError(number, ": Row objects cannot be mixed with dicts or questions.")

    def iter_cells(self, name: Any) -> Iterator[Any]:
        if name is None:
            return repeat(None)
        if isinstance(self.data, list):
            return (record.get(name) for record in self.data)
        if _is_data_frame(self.data):
            return iter(self.data[name])
        return (cell for batch in self.data.select_columns([name]).iter(1024) for cell in batch[name])

    def is_record_empty(self, index: int) -> bool:
        cells = self.data.iloc[index] if _is_data_frame(self.data) else self.data[index].values()
        return all(map(is_blank, cells))

    def find_column(self, name: str, advice: str) -> Any:
        if self.names.count(name) == 1:
            return name
        matches = [candidate for candidate in self.names if _normalize_name(candidate) == _normalize_name(name)]
        if len(matches) != 1:
            raise self.create_error(f"There is {'more than one' if matches else 'no'} column {name!r}.", advice)
        return matches[0]

    def create_error(self, problem: str, advice: str) -> ColumnError:
        if "column 2" in self.names or len(self.names) == 1:  # the CSV reader's name for an empty header cell
            advice += " If the file's first line is a title, remove it."
        return ColumnError(f"{problem} Columns found: {', '.join(map(repr, self.names))}.", advice)


def _format_mapping_advice(role: str) -> str:
    return f"Pass --columns {role}=NAME on the command line, or columns={{{role!r}: 'NAME'}} in Python."


def _assign_roles(table: _Table, columns: Mapping[str, str], need_answers: bool) -> dict[str, Any]:
    """Return the column of each role, from `columns`, then `ROLES`, then `FALLBACK_ROLES`."""

    def create_error(problem: str, role: str) -> ColumnError:
        return table.create_error(problem, _format_mapping_advice(role))

    def find_unused(names: Sequence[str]) -> list[Any]:
        return [name for name in table.names if _normalize_name(name) in names and name not in roles.values()]

    def assign_role(role: str, tiers: Iterable[Sequence[str]], is_required: bool = True) -> None:
        if role in roles or role in columns:
            return
        matches = next(filter(None, map(find_unused, tiers)), [])
        if len(matches) > 1 and is_required:
            raise create_error(f"Both {matches[0]!r} and {matches[1]!r} could be the {role}.", role)
        if len(matches) == 1:
            roles[role] = matches[0]

    for role in columns:
        if role not in ROLES:
            raise create_error(f"Unknown key {role!r} in the mapping; expected {', '.join(ROLES)}.", "question")
    roles = {
        role: table.find_column(name, _format_mapping_advice(role)) for role, name in columns.items() if name != ""
    }
    if "messages" in roles and "question" not in roles:
        return roles
    # Outside GLoRE's layout, a text column `input` is often only a part of the prompt.
    input_cells = [next(table.iter_cells(name), None) for name in find_unused(["input"])]
    is_glore = "ideal" in map(_normalize_name, table.names) or any(map(is_list, input_cells))
    for role, tiers in ROLES.items():
        if role != "messages" or not columns.get("question"):
            assign_role(role, [[name for name in tier if name != "input" or is_glore] for tier in tiers])
    if "messages" in roles:
        if "question" in roles:
            both_names = f"{roles['messages']!r} and {roles['question']!r}"
            raise create_error(f"Both {both_names} could hold the question; map only one.", "messages")
        return roles

    has_standard_question = "question" in roles
    assign_role("question", FALLBACK_ROLES["question"])
    if need_answers or not has_standard_question:
        assign_role("answer", FALLBACK_ROLES["answer"], is_required=need_answers)
    for role in ("question", "answer") if need_answers else ("question",):
        if role not in roles:
            expected = f"{role!r} or {'text' if role == 'question' else 'label'!r}"
            raise create_error(f"No column holds the {role}; expected a name such as {expected}.", role)

    question_name, candidates = _normalize_name(roles["question"]), [*CONTEXT_CANDIDATES]
    if "question" not in columns and question_name in TEXT_PAIRS:
        assign_role("context", [[TEXT_PAIRS[question_name]]])
    elif "question" not in columns and question_name in ("question", "hypothesis"):
        candidates += ["text", "sentence"]
    if "context" not in {*roles, *columns} and (unused_names := find_unused(candidates)):
        advice = f"{_format_mapping_advice('context')} An empty NAME selects no context."
        raise table.create_error(f"{unused_names[0]!r} may be the context; if so, name it 'context'.", advice)
    return roles


def _validate_row(row: Row, need_answers: bool) -> None:
    if not row.question:
        raise RowError(row.number, ": the question is empty.")
    if need_answers and not row.answer:
        cause = "conversation does not end with an assistant's answer" if row.messages else "answer is empty"
        raise RowError(row.number, f": the {cause}.")


def _parse_table(
    table: _Table, columns: Mapping[str, str], need_answers: bool, group_by: str | None, first_number: int = 1
) -> Iterator[Row | RowError]:
    if not table.names:
        return
    roles = _assign_roles(table, columns, need_answers)
    question_column, answer_column = roles.get("messages", roles.get("question")), roles.get("answer")
    group_column = None if group_by is None else table.find_column(group_by, "Group by one of them.")
    label_names = getattr(table.features.get(answer_column), "names", None)
    group_names = getattr(table.features.get(group_column), "names", None)
    # The GLoRE benchmark stores the context and the question as chat messages in a column `input`.
    is_glore = "question" in roles and _normalize_name(question_column) == "input"
    hints_column = roles.get("hints") if need_answers else None  # hints are training targets, never inputs
    if hints_column is not None and "hints" not in columns:  # an unmapped column of that name may contain prose
        first_cell = next((cell for cell in table.iter_cells(hints_column) if not is_blank(cell)), None)
        if not (isinstance(first_cell, Mapping) or str(first_cell).lstrip().startswith("{")):
            hints_column = None
    names = roles.get("context"), question_column, answer_column, group_column, hints_column, roles.get("choices")
    interned_contexts: dict[str, str] = {}
    for index, cells in enumerate(zip(*map(table.iter_cells, names), strict=False)):
        context, question, answer, group, hints, choices_cell = cells
        if is_blank(question) and table.is_record_empty(index):
            continue
        try:
            context, messages = cell_to_text(context), None
            if label_names and answer is not None:
                if need_answers and not 0 <= answer < len(label_names):
                    raise ValueError(f"the label is {answer}, which marks an unlabeled row; filter such rows out")
                answer = label_names[answer] if 0 <= answer < len(label_names) else None
            if group_names and group is not None and group >= 0:
                group = group_names[group]
            if is_glore and (is_list(question) or str(question).startswith('[{"')):
                *earlier_turns, question = [message["content"] for message in parse_messages(question)] or [""]
                context = "\n".join(filter(None, [context, *earlier_turns]))
            elif "messages" in roles or is_list(question):
                if context:
                    raise ValueError("a conversation has no context; move it into a turn, or map context to ''")
                messages, question, answer = parse_chat(question, answer)
            if not (question := cell_to_text(question)):
                raise ValueError("the question is empty")
            if (parsed_choices := parse_choices(choices_cell)) is None:
                if "choices" in columns:
                    raise ValueError(f'expected choices such as ["red", "blue"], but got {choices_cell!r:.60}')
                warnings.warn(
                    f"Cells of {roles['choices']!r} that hold no list do not limit the answers.", stacklevel=1
                )
            choices, choice_keys = parsed_choices or ((), ())
            answer = cell_to_text(answer[0] if is_list(answer) and len(answer) == 1 else answer)
            yield Row(
                number=first_number + index,
                question=question,
                context=interned_contexts.setdefault(context, context),
                answer=SPREADSHEET_BOOLEANS.get(answer, answer) or None,
                messages=messages,
                group=None if group_column is None else strip_trailing_zero(cell_to_text(group)) or "none",
                hints=parse_hints(hints),
                choices=choices,
                choice_keys=choice_keys,
            )
        except ValueError as error:
            yield RowError(first_number + index, f": {error}.")


def _resolve_choice_answers(rows: list[Row]) -> list[Row]:
    """Replace each answer that is a choice's key, letter or index by its text. All rows must use one convention."""
    if not (choice_rows := [row for row in rows if row.choices]):
        return rows
    # Indices are 0-based, unless no answer is 0 and one would then be out of range.
    answers = [(strip_trailing_zero(row.answer or ""), str(len(row.choices))) for row in choice_rows]
    is_one_based = all(answer != "0" for answer, _ in answers) and any(answer == count for answer, count in answers)
    conventions: list[Callable[[Row], Sequence[str]]] = [
        lambda row: row.choices,
        lambda row: [chr(ord("A") + index) for index in range(len(row.choices))],
        lambda row: [str(index + is_one_based) for index in range(len(row.choices))],
    ]
    if all(row.choice_keys for row in choice_rows):
        conventions.insert(0, lambda row: row.choice_keys)

    def find_answer_index(row: Row, names: Sequence[str]) -> int | None:
        if row.answer in names:
            return names.index(row.answer)
        answer = strip_trailing_zero(row.answer or "").casefold()
        return next((index for index, name in enumerate(names) if name.casefold() == answer), None)

    def count_matches(convention: Callable[[Row], Sequence[str]]) -> int:
        return sum(find_answer_index(row, convention(row)) is not None for row in choice_rows)

    get_names = max(conventions, key=count_matches)

    def resolve_answer(row: Row) -> Row:
        if (index := find_answer_index(row, get_names(row))) is None:
            raise RowError(row.number, f": the answer {row.answer!r:.60} is none of {list(get_names(row))!r:.100}.")
        return replace(row, answer=row.choices[index])

    return [resolve_answer(row) if row.choices else row for row in rows]


def _is_data_frame(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def _normalize_name(name: Any) -> str:
    return str(name).lstrip("\ufeff").strip().casefold()
