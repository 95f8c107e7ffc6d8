"""Find the sentences of a context that an answer depends on."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from ..pretrained.abstention import QUESTION, UNKNOWN, Abstention, WordRolePredictions
from ..text.english import is_function_word
from ..text.labels import normalize_label
from ..text.normalization import strip_markup
from ..text.sentences import split_sentences
from ..text.words import BY_SCRIPT, hash_word, split_words

# The search may answer contexts with this many sentences in total, plus the second number per context sentence.
BASE_SENTENCE_BUDGET, BUDGET_PER_SENTENCE = 2000, 16
MAX_ORDERED_SENTENCES = 128  # ordering by shared words takes quadratic time


class _SubsetTester:
    """Tests whether subsets of `sentences` give `answer`, and counts their sentences against the budget."""

    def __init__(self, sentences: Sequence[str], answer: str, answer_contexts: Callable[[list[str]], list[str]]):
        self.sentences, self.answer, self.answer_contexts = sentences, answer, answer_contexts
        self.remaining_budget = BASE_SENTENCE_BUDGET + BUDGET_PER_SENTENCE * len(sentences)

    def test_subsets(self, subsets: Sequence[Sequence[int]]) -> list[bool]:
        self.remaining_budget -= sum(map(len, subsets))
        contexts = ["\n\n".join(self.sentences[index] for index in subset) for subset in subsets]
        answers = iter(self.answer_contexts([context for context in contexts if context]))
        return [bool(context) and next(answers) == self.answer for context in contexts]


def find_evidence(
    question: str,
    context: str,
    answer: str,
    answer_contexts: Callable[[list[str]], list[str]],
    word_role_predictions: WordRolePredictions | None = None,
    abstention: Abstention | None = None,
) -> list[str]:
    """The sentences of `context` that `answer` depends on, in proof order.

    `answer_contexts` answers `question` for each of several contexts. Only the pretrained adapter has the last two
    arguments, and its evidence is the verifier's proof, so it needs no further answers.
    """
    roles, is_unknown = word_role_predictions, normalize_label(answer) == normalize_label(UNKNOWN)
    sentences = _get_sentences(context)
    if roles is not None and len(stripped := _get_sentences(strip_markup(context))) != len(sentences):
        sentences = stripped  # its sentence indices refer to the text without markup
    question_keys = _hash_content_words(question)
    if abstention is not None:
        proof = roles.proof if roles and abstention.cause == "conflict" else ()
        indices = [index for index in dict.fromkeys((*proof, *abstention.sentences)) if index != QUESTION]
    elif roles is not None:
        indices = list(roles.proof) or roles.find_deciding_rules()
    elif is_unknown:
        last_key = set(question_keys[-1:])
        indices = [index for index, text in enumerate(sentences) if last_key & set(_hash_content_words(text))]
    else:
        tester = _SubsetTester(sentences, answer, answer_contexts)
        indices = _minimize_subset(list(range(len(sentences))), tester)
        if len(indices) <= MAX_ORDERED_SENTENCES:
            keys = {index: set(_hash_content_words(sentences[index])) for index in indices}
            ordered = _order_by_shared_words(keys, set(question_keys[:1]))
            # Some adapters depend on the order of the sentences.
            indices = ordered if ordered == indices or tester.test_subsets([ordered])[0] else indices
    return [sentences[index] for index in indices if index < len(sentences)]


def _get_sentences(text: str) -> list[str]:
    return [text[span.start : span.stop] for span in split_sentences(text)]


def _hash_content_words(text: str) -> list[int]:
    return [hash_word(word, BY_SCRIPT) for word in split_words(text, BY_SCRIPT) if not is_function_word(word)]


def _minimize_subset(indices: list[int], tester: _SubsetTester) -> list[int]:
    """Delta debugging: remove ever smaller chunks until no sentence can be removed, or the budget is exhausted."""
    chunk_size = -(-len(indices) // 4)
    while len(indices) > 1:
        chunks = [set(indices[start : start + chunk_size]) for start in range(0, len(indices), chunk_size)]
        if (len(chunks) - 1) * len(indices) > tester.remaining_budget:
            break
        results = tester.test_subsets([[index for index in indices if index not in chunk] for chunk in chunks])
        removable = [chunk for chunk, is_sufficient in zip(chunks, results, strict=True) if is_sufficient]
        if not removable and chunk_size == 1:
            break
        # With two proofs, either chunk can be removed but not both, so the number removed together is halved.
        count = len(removable)
        while count:
            removed = set().union(*removable[:count])
            remaining = [index for index in indices if index not in removed]
            if count == 1 or tester.test_subsets([remaining])[0]:
                indices = remaining
                break
            count //= 2
        chunk_size = max(1, min(chunk_size // 2 if count == len(removable) else chunk_size, len(indices) // 4))
    return indices


def _order_by_shared_words(keys: Mapping[int, set[int]], start_keys: set[int]) -> list[int]:
    """Order the sentences so that each shares a rare word with `start_keys` or with an earlier sentence."""
    counts = Counter(key for sentence_keys in keys.values() for key in sentence_keys)
    max_count = max(2, len(keys) // 2)  # a word in more sentences belongs to the template
    rare_keys = {index: {key for key in keys[index] if 1 < counts[key] <= max_count} for index in keys}
    remaining, seen_keys, ordered = list(keys), set(start_keys), []

    def rank_sentence(index: int) -> tuple[bool, int]:
        is_disconnected = seen_keys.isdisjoint(rare_keys[index] | (start_keys & keys[index]))
        return is_disconnected, len(rare_keys[index] - seen_keys)

    while remaining:
        ordered.append(min(remaining, key=rank_sentence))
        remaining.remove(ordered[-1])
        seen_keys |= keys[ordered[-1]]
    return ordered
