"""The names of a training set: words that stand for arbitrary entities, so that only their links should matter."""

from collections import Counter
from collections.abc import Sequence, Set

from ..rows import Row
from .sentences import split_sentences
from .words import hash_word, hash_words, split_words

MIN_CAPITALIZED_FRACTION = 0.9  # of the contexts with a name; "Bill" and "bill" share a key
MIN_LINKED_FRACTION = 0.5  # of the questions with a name, whose context has it too
MIN_COPIED_FRACTION = 0.8  # of the answers with a name, whose context has it in the same form
MIN_LEAK_GAIN = 0.25  # in accuracy, over the majority answer
MAX_SAMPLED_ROWS = 20_000


def find_names(
    rows: Sequence[Row], language: str | None, includes_copied_answers: bool, is_strict: bool = True
) -> set[int]:
    """Return the keys of the words that questions share with their contexts, and that contexts capitalize.

    With `is_strict`, a question must also capitalize the word after the start of a sentence. That excludes "All".
    A word that occurs in answers is a name only with `includes_copied_answers`, and if those answers copy it.
    """
    mentions, capitalized, asked, linked, answered, copied = (Counter[int]() for _ in range(6))
    candidates: set[int] = set()
    for row in _sample_rows(rows):
        context_words = set(split_words(row.context, language))
        context_keys = {word: hash_word(word, language) for word in context_words}
        mentions.update(context_keys.values())
        capitalized.update(key for word, key in context_keys.items() if word[0].isupper())
        question_keys = set(hash_words(row.question, language))
        asked.update(question_keys)
        linked.update(question_keys.intersection(context_keys.values()))
        for sentence in split_sentences(row.question):
            words = split_words(row.question[sentence.start : sentence.stop], language)[1:]
            candidates.update(hash_word(word, language) for word in words if _is_capitalized(word))
        answer_words = {word for word in split_words(row.answer or "", language) if word[0].isalpha()}
        answered.update(hash_word(word, language) for word in answer_words)
        copied.update(context_keys[word] for word in answer_words & context_words)
    names = {
        key
        for key in (candidates if is_strict else linked.keys()) - answered.keys()
        if linked[key] >= MIN_LINKED_FRACTION * asked[key]
        and capitalized[key] >= MIN_CAPITALIZED_FRACTION * mentions[key]
    }
    copied_names = {key for key, count in copied.items() if count >= MIN_COPIED_FRACTION * answered[key]}
    return names | copied_names if includes_copied_answers else names


def do_names_reveal_answers(rows: Sequence[Row], names: Set[int], language: str | None) -> bool:
    """Whether questions with the same `names` have the same answer in other contexts, far beyond chance."""
    rows, hit_count = _sample_rows(rows), 0
    latest_rows: dict[tuple[int, ...], Row] = {}
    for row in rows:
        asked_names = tuple(key for key in hash_words(row.question, language) if key in names)
        if asked_names and (previous_row := latest_rows.get(asked_names)):
            hit_count += previous_row.context != row.context and previous_row.answer == row.answer
        latest_rows[asked_names] = row
    return hit_count >= max(Counter(row.answer for row in rows).values()) + MIN_LEAK_GAIN * len(rows)


def _is_capitalized(word: str) -> bool:
    """A word of several uppercase letters is more often a keyword than a name."""
    return word[0].isupper() and (len(word) == 1 or not word.isupper())


def _sample_rows(rows: Sequence[Row]) -> Sequence[Row]:
    return rows[:: -(-len(rows) // MAX_SAMPLED_ROWS)]
