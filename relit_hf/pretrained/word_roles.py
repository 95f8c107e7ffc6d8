"""The role that the pretrained adapter predicts for each word of a prompt, and queries over those roles.

A label is a role followed by details. "if unmet - asked" is an unmet negative condition on the question's subject.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from ..text.english import LEMMAS
from ..text.words import hash_word

FACT, IF, THEN, ASK, NAME = "fact", "if", "then", "ask", "name"
LIMIT = "limit"  # the number in "over 18", with the comparator and the side of it that the value is on
READ = "read"  # any other word of a fact or a rule
UNREAD = "unread"  # every word of a sentence that is neither a fact nor a rule
OPEN = "open"  # a condition on an entity other than the question's subject, which a general rule might satisfy
QUESTION = -1  # the sentence index of the question


@dataclass(frozen=True)
class LabeledSpan:
    """Consecutive words with one label."""

    sentence_index: int
    label: str
    keys: frozenset[int]  # of its content words

    @property
    def role(self) -> str:
        return self.label.split()[0]

    @property
    def is_unmet(self) -> bool:
        return self.role == OPEN or " unmet" in self.label

    def may_satisfy(self, condition: "LabeledSpan") -> bool:
        """Whether it has the polarity and the words of `condition`. Adjacent conditions may have merged."""
        is_similar = self.keys <= condition.keys or condition.keys <= self.keys
        return is_similar and self.label.split()[2] == condition.label.split()[2]


@dataclass(frozen=True)
class WordRolePredictions:
    words: np.ndarray  # the `WORD` records of the context and the question
    probabilities: np.ndarray  # (words, labels)
    labels: Sequence[str]
    proof: tuple[int, ...] = ()  # the sentences from which the verifier derived the statement or its negation
    supplied_answer: str | None = None  # the answer of that proof, if it replaces the network's Unknown or Unsure

    @cached_property
    def sentence_indices(self) -> np.ndarray:
        return np.where(self.words["asks"], QUESTION, self.words["sentence"])

    @cached_property
    def spans(self) -> list[LabeledSpan]:
        groups = zip(self.sentence_indices.tolist(), self.probabilities.argmax(1).tolist(), strict=True)
        words = zip(groups, self.words["key"].tolist(), self.words["is_function"].tolist(), strict=True)
        spans = [
            LabeledSpan(index, self.labels[label], frozenset(key for _, key, is_function in run if not is_function))
            for (index, label), run in groupby(words, lambda word: word[0])
        ]
        return [span for span in spans if span.keys]

    @cached_property
    def question_keys(self) -> frozenset[int]:
        """The keys of the question's predicate."""
        return frozenset().union(*(span.keys for span in self.spans if span.role == ASK))

    @cached_property
    def unread(self) -> dict[int, float]:
        """For each sentence that is probably not a fact, a rule or a question, that probability."""
        if UNREAD not in self.labels:
            return {}
        bins: np.ndarray = self.sentence_indices - QUESTION
        means = np.bincount(bins, self.probabilities[:, self.labels.index(UNREAD)]) / np.bincount(bins).clip(1)
        return {index: mean for index, mean in enumerate(means.tolist(), QUESTION) if mean > 0.5}

    @property
    def least_confident_sentence(self) -> int:
        return int(self.sentence_indices[self.probabilities.max(1).argmin()])

    def find_deciding_rules(self) -> list[int]:
        """The rules that conclude the question's predicate, preceded by those that conclude their unmet conditions."""
        conclusion_keys, rules_by_key = defaultdict[int, set[int]](set), defaultdict(list)
        unmet_conditions = defaultdict[int, list[frozenset[int]]](list)
        for span in self.spans:
            if span.role == THEN:
                conclusion_keys[span.sentence_index] |= span.keys
            elif span.is_unmet:
                unmet_conditions[span.sentence_index].append(span.keys)
        for index, keys in conclusion_keys.items():
            for key in keys:
                rules_by_key[key].append(index)
        goals, rule_indices = [self.question_keys] if self.question_keys else [], dict[int, None]()
        for goal in goals:  # a queue, which grows during the loop
            for index in rules_by_key[min(goal)]:
                if index not in rule_indices and goal <= conclusion_keys[index]:
                    rule_indices[index] = None
                    goals += unmet_conditions[index]
        return list(rule_indices)[::-1]

    def find_asserting_sentences(self) -> tuple[int, ...]:
        """The facts and the fired rules that assert or negate the question's predicate."""
        asserted_keys = defaultdict[int, set[int]](set)
        for span in self.spans:
            if span.role in (FACT, THEN) and not span.is_unmet and span.label.endswith("asked"):
                asserted_keys[span.sentence_index] |= span.keys
        goal = self.question_keys
        return tuple(index for index, keys in asserted_keys.items() if goal and goal <= keys)

    def find_used_sentences(self) -> tuple[int, ...]:
        """The facts and fired rules that supply a word of the question, then of their conditions, and so on."""
        suppliers, condition_keys = defaultdict(list), defaultdict[int, set[int]](set)
        for span in self.spans:
            if span.role == IF:
                condition_keys[span.sentence_index] |= span.keys
            for key in span.keys if span.role in (FACT, THEN) and not span.is_unmet else ():
                suppliers[key].append(span.sentence_index)
        pending_keys, indices = list(self.question_keys), set()
        while pending_keys:
            for index in suppliers.pop(pending_keys.pop(), ()):
                indices.add(index)
                pending_keys += condition_keys.pop(index, ())
        return tuple(sorted(indices))

    def find_relevant_open_rules(self) -> tuple[int, ...]:
        """The rules with an open condition that would decide the question, if all open conditions were satisfied."""
        if OPEN not in self.labels or self.labels.index(OPEN) not in self.probabilities.argmax(1):
            return ()
        disjunctions = set(self.sentence_indices[self.words["key"] == hash_word("or", LEMMAS)].tolist())
        conditions, conclusions, conditions_by_key = (defaultdict[int, list[LabeledSpan]](list) for _ in range(3))
        for span in self.spans:
            if span.is_unmet:
                (conclusions if span.role == THEN else conditions)[span.sentence_index].append(span)
                for key in span.keys if span.role != THEN else ():
                    conditions_by_key[key].append(span)
        # For each condition that may be satisfied, the rule with the open condition that it depends on.
        origins = {span: span.sentence_index for span in self.spans if span.role == OPEN}
        pending, rule_indices = list(origins), set()
        while pending:
            condition = pending.pop()
            index, origin = condition.sentence_index, origins[condition]
            if index not in disjunctions and not all(span in origins for span in conditions[index]):
                continue
            for conclusion in conclusions.pop(index, ()):
                if conclusion.label.endswith("asked") and self.question_keys <= conclusion.keys:
                    rule_indices.add(origin)
                candidates = (conditions_by_key[key] for key in conclusion.keys)
                for candidate in min(candidates, key=lambda spans: len(spans) or np.inf):
                    if candidate not in origins and conclusion.may_satisfy(candidate):
                        origins[candidate] = origin
                        pending.append(candidate)
        return tuple(sorted(rule_indices))
