"""Parse the context and the question of a row, and derive the statement or its negation."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property

from .entailments import expand_nouns
from .grammar import lexicon
from .grammar.formulas import TRUE, VARIABLE, Formula, iter_literals, negate
from .grammar.parser import parse_statement
from .grammar.questions import Goal, parse_question
from .grammar.scope import Statement
from .grammar.tokens import tokenize_sentence
from .headings import is_document_title, is_heading, is_neutral, strip_setting, strip_topic
from .prover import Closure, Derivation, flatten_proof
from .terms import get_literal_terms, get_terms


class Verification:
    """The symbolic analysis of one row. `suspect_indices` are the sentences that the network labeled as unread."""

    def __init__(self, sentences: Sequence[str], question: str, suspect_indices: Collection[int] = ()) -> None:
        sentences = list(map(strip_topic, strip_setting(sentences)))
        self.tokens = [tokenize_sentence(sentence) for sentence in sentences]
        self.statements: dict[int, Statement] = {}
        self.headings, self.unread_indices = list[int](), list[int]()
        self.opaque_indices = list[int]()  # the parsed sentences that have an opaque literal
        self.suspect_indices = suspect_indices
        statement = None
        for index, (sentence, tokens) in enumerate(zip(sentences, self.tokens, strict=True)):
            has_pronoun = not lexicon.THIRD_PERSON_PRONOUNS.isdisjoint(tokens)
            statement = parse_statement(sentence, statement.referents if statement and has_pronoun else ())
            if is_neutral(tokens) or is_heading(tokens, statement) or (index == 0 and is_document_title(sentence)):
                self.headings.append(index)
            elif statement is None:
                self.unread_indices.append(index)
            elif statement.is_opaque:
                self.opaque_indices.append(index)
            if statement is not None:
                self.statements[index] = statement

        entities = [entity for statement in self.statements.values() for entity in statement.entities]
        self.names = frozenset(entity.name for entity in entities)
        rules = [(index, rule) for index, statement in self.statements.items() for rule in statement.rules]
        self.goal = parse_question(
            question, self.names, {literal.words for _, rule in rules for literal in rule.conclusions}
        )
        goal = self.goal or Goal(TRUE, ())
        self.goal_literals = tuple(iter_literals(goal.formula))
        self.closure = Closure(rules, [*entities, *goal.entities], goal.formula)
        self.overridden_indices = self._find_overridden_rules()
        if self.overridden_indices:
            rules = [(index, rule) for index, rule in rules if index not in self.overridden_indices]
            self.closure = Closure(rules, [*entities, *goal.entities], goal.formula)
        self.proofs: dict[bool, list[Derivation]] = {}  # for each truth value that follows
        for truth_value, formula in ((True, goal.formula), (False, negate(goal.formula))) if self.goal else ():
            derivations = self.closure.prove(expand_nouns(formula))
            if derivations is not None and not _has_tense_mismatch(formula, derivations):
                self.proofs[truth_value] = flatten_proof(derivations)

    def _find_overridden_rules(self) -> set[int]:
        """The general rules whose conclusion is negated by the next rule or by a fact before it, after "However"."""
        indices = set()
        subjects = {literal.subject for literal in self.goal_literals}
        for derivation in self.closure.derivations:
            index = derivation.sentence_index
            if index and self.statements[index].is_override and derivation.literal.subject in subjects:
                opposite = negate(derivation.literal._replace(subject=VARIABLE))
                earlier = [other for other in self.statements if other < index and not self.statements[other].entities]
                last_rule = [other for other in earlier if self.tokens[other] == self.tokens[earlier[-1]]]
                indices |= {other for other in last_rule if opposite in self.statements[other].conclusions}
        return indices

    @cached_property
    def proof_steps(self) -> list[Derivation]:
        return [derivation for proof in self.proofs.values() for derivation in proof]

    @cached_property
    def proof_indices(self) -> tuple[int, ...]:
        """The sentences of the proofs in proof order, with the antecedents of pronouns and the rest of each list."""
        indices = list[int]()
        for index in (step.sentence_index for step in self.proof_steps if step.sentence_index is not None):
            start, stop = index, index + 1
            while self.statements[start].uses_antecedent:
                start -= 1
            while stop < len(self.tokens) and self.tokens[stop] == self.tokens[index]:
                stop += 1
            indices += range(start, stop)
        return tuple(dict.fromkeys(indices))

    @cached_property
    def goal_terms(self) -> frozenset[int]:
        return get_literal_terms(*self.goal_literals)

    @cached_property
    def proof_terms(self) -> frozenset[int]:
        return self.goal_terms.union(*(get_terms(self.tokens[index]) for index in self.proof_indices))

    @cached_property
    def statement_terms(self) -> frozenset[int]:
        indices = self.statements.keys() - self.headings
        return frozenset().union(*(get_terms(self.tokens[index]) for index in indices))

    @cached_property
    def subjects(self) -> frozenset[str]:
        """The subjects of the question and of the proof."""
        return frozenset(
            literal.subject for literal in (*self.goal_literals, *(step.literal for step in self.proof_steps))
        )

    @cached_property
    def name_terms(self) -> frozenset[int]:
        """The terms of the entities that are subjects in the context."""
        return get_terms(tuple(word for name in self.names if "'s" not in name for word in name.split()))

    @cached_property
    def subject_terms(self) -> frozenset[int]:
        return get_terms(tuple(word for subject in self.subjects for word in subject.split()))

    @cached_property
    def related_derivations(self) -> list[Derivation]:
        """The derivations about the proof's subjects, outside the proof."""
        steps = set(self.proof_steps)
        return [
            step for step in self.closure.derivations if step.literal.subject in self.subjects and step not in steps
        ]

    @cached_property
    def related_terms(self) -> frozenset[int]:
        return get_literal_terms(*(derivation.literal for derivation in self.related_derivations))

    @cached_property
    def has_rule_step(self) -> bool:
        """Whether the proof applies a rule, as opposed to only stated facts."""
        rules = (rule for index in self.proof_indices for rule in self.statements[index].rules)
        return any(rule.condition != TRUE or VARIABLE in rule.conclusions[0].subject for rule in rules)

    @cached_property
    def steps_by_verb(self) -> dict[tuple[str, bool], list[Derivation]]:
        steps = defaultdict(list)
        for step in self.proof_steps:
            steps[step.literal.words[0], step.literal.is_positive].append(step)
        return steps

    @cached_property
    def proof_words(self) -> frozenset[str]:
        return frozenset(step.literal.words[-1] for step in self.proof_steps if step.literal.is_positive)


def _has_tense_mismatch(goal: Formula, derivations: Sequence[Derivation]) -> bool:
    """Whether a fact about the past answers a question about the present: "Ana smoked" and "Does Ana smoke?"."""
    is_present = not any(literal.is_past_event for literal in iter_literals(goal))
    return is_present and any(step.literal.is_past_event and not step.premises for step in derivations)
