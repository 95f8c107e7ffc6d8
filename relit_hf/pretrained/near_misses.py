"""Find the parsed sentences that would decide a question but for a difference in wording.

The prover matches predicates word for word. So a missing proof shows that the text is silent only if no sentence says
nearly what a proof needs.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from ..text.english import is_function_word
from .entailments import expand_nouns
from .grammar import lexicon
from .grammar.formulas import (
    AND,
    NUMBER,
    PAST,
    PLAIN,
    VARIABLE,
    Formula,
    Junction,
    Literal,
    bind_subject,
    conjoin,
    get_owner,
    iter_literals,
    negate,
)
from .grammar.tokens import Tokens, split_tokens
from .prover import Derivation
from .terms import covers_terms, get_literal_terms, get_terms
from .verification import Verification

MIN_SHARED_FRACTION = 0.7  # of a predicate's terms, for another wording to count as a near miss


def find_near_misses(verification: Verification) -> tuple[int, ...]:
    """The sentences that nearly state the goal, or else a rule that nearly fires, with the facts that it would use."""
    matcher = _Matcher(verification)
    conclusions_by_words = defaultdict(list)
    for index, statement in verification.statements.items():
        for rule in statement.rules:
            for conclusion in rule.conclusions:
                conclusions_by_words[conclusion.words].append((index, rule.condition, conclusion))
    for literal in verification.goal_literals:
        exact_indices = {index for index, _, _ in conclusions_by_words.get(literal.words, ())}
        rewordings = (
            derivation
            for derivation in matcher.find_rewordings(literal)
            if derivation.literal.words == literal.words
            or not (derivation.sentence_index in exact_indices or _is_contrast(derivation.literal, literal))
        )
        if indices := _get_indices(rewordings) or _find_unmatched_mentions(verification, literal):
            return tuple(sorted(indices))
    needed = [*verification.goal_literals, *iter_literals(negate(conjoin(*verification.goal_literals)))]
    visited = set(needed)
    for literal in needed:  # a queue, which grows during the loop
        for index, condition, conclusion in conclusions_by_words.get(literal.words, ()):
            name = literal.subject.removesuffix(conclusion.subject.removeprefix(VARIABLE))
            if conclusion.bind(name).subject != literal.subject or conclusion.is_positive != literal.is_positive:
                continue
            bound_condition = bind_subject(condition, name)
            if (support := matcher.find_near_proof(bound_condition)) is not None:
                return tuple(sorted({index, *support}))
            undecided = [other for other in iter_literals(bound_condition) if not matcher.is_decided(other)]
            needed += [other for other in undecided if other not in visited]
            visited.update(undecided)
    return ()


def _find_unmatched_mentions(verification: Verification, goal: Literal) -> set[int]:
    """If no sentence has the predicate of `goal`, the sentences that have its terms in another construction."""
    literals_by_index = {
        index: [
            literal
            for rule in statement.rules
            for literal in (*rule.conclusions, *iter_literals(expand_nouns(rule.condition)))
        ]
        for index, statement in verification.statements.items()
    }
    derived_literals = (derivation.literal for derivation in verification.closure.derivations)
    if any(literal.words == goal.words for literal in chain(derived_literals, *literals_by_index.values())):
        return set()
    if len(goal.words) == 2 and goal.words[0] == "be":  # another form of one word is rarely a paraphrase
        return set()
    terms = get_terms(goal.words) - verification.name_terms
    indices = set()
    for index, tokens in enumerate(verification.tokens):
        contrasts = [literal for literal in literals_by_index.get(index, ()) if _is_contrast(literal, goal)]
        if covers_terms(get_terms(tokens) - get_literal_terms(*contrasts), terms):
            indices.add(index)
    return indices


class _Matcher:
    """Compares the literals that a proof needs with those that follow from the text."""

    def __init__(self, verification: Verification) -> None:
        self.verification = verification
        self.derivations_by_term = defaultdict[int, list[Derivation]](list)
        self.measurements = defaultdict[str, list[Derivation]](list)  # by subject
        self.roles = defaultdict[str, set[str]](set)  # for each subject, the words that the text equates it with
        for derivation in verification.closure.derivations:
            literal = derivation.literal
            if derivation.sentence_index is None:
                continue
            for term in get_terms(literal.words):
                self.derivations_by_term[term].append(derivation)
            if literal.quantity:
                self.measurements[literal.subject].append(derivation)
            if literal.words[0] == "be" and literal.is_positive and lexicon.PREPOSITIONS.isdisjoint(literal.words[:2]):
                self.roles[literal.subject].update(literal.words[1:])

    def is_proved(self, formula: Formula) -> bool:
        return self.verification.closure.prove(expand_nouns(formula)) is not None

    def is_decided(self, literal: Literal) -> bool:
        return self.is_proved(literal) or self.is_proved(negate(literal))

    def find_near_proof(self, condition: Formula) -> set[int] | None:
        """The sentences that nearly meet an unmet `condition`, or None. A kind may be unstated if the rest holds."""
        if self.is_proved(condition):
            return None
        is_conjunction = isinstance(condition, Junction) and condition.connective == AND
        operands = condition.operands if isinstance(condition, Junction) and is_conjunction else (condition,)
        remainder = conjoin(*(operand for operand in operands if not self._is_unstated_kind(operand)))
        has_property = any(not literal.is_noun for literal in iter_literals(remainder))
        return self._find_support(remainder if has_property else condition)

    def _is_unstated_kind(self, formula: Formula) -> bool:
        literals = iter_literals(formula)
        return all(literal.is_noun and literal.is_positive and not self.is_decided(literal) for literal in literals)

    def _find_support(self, formula: Formula) -> set[int] | None:
        if isinstance(formula, Junction):
            supports = [support for support in map(self._find_support, formula.operands) if support is not None]
            is_met = len(supports) == len(formula.operands) if formula.connective == AND else bool(supports)
            return set[int]().union(*supports) if is_met else None
        if self.is_decided(formula):
            return set() if self.is_proved(formula) else None
        rewordings = self.find_rewordings(formula)
        return _get_indices(other for other in rewordings if _may_satisfy(other.literal, formula)) or None

    def find_rewordings(self, literal: Literal) -> list[Derivation]:
        """The derivations that may express `literal` or its negation in other words, or with another name."""
        candidates = (derivation for term in get_terms(literal.words) for derivation in self.derivations_by_term[term])
        derivations = [derivation for derivation in candidates if self._may_express(derivation.literal, literal)]
        measurements = self.measurements[literal.subject] if literal.quantity else []
        if all(other.literal.words != literal.words for other in measurements):
            derivations += [other for other in measurements if _may_be_same_quantity(other.literal, literal)]
        return derivations

    def _may_express(self, known: Literal, needed: Literal) -> bool:
        if known.words == needed.words:
            if known.subject != needed.subject:
                return self._describes(known.subject, needed.subject) or self._describes(needed.subject, known.subject)
            return {known.modality, needed.modality} == {PLAIN, PAST}
        if self._is_simple(known) and self._is_simple(needed):
            return False
        if known.subject != needed.subject:  # the subject may be an object, as in a passive sentence
            has_subject = get_terms(split_tokens(get_owner(needed.subject))) <= get_terms(known.words)
            return has_subject and not _is_contrast(known, needed)
        return _is_similar(known, needed)

    def _is_simple(self, literal: Literal) -> bool:
        """Whether the predicate is one adjective or noun, or a verb and a named entity. Those match or else differ."""
        verb, *objects = literal.words
        is_name = bool(objects) and get_terms(tuple(objects)) <= self.verification.name_terms and "it" not in objects
        return (verb == "be" and len(objects) == 1) or (is_name and lexicon.PREPOSITIONS.isdisjoint(objects))

    def _describes(self, description: str, name: str) -> bool:
        """Whether `description`, such as "ana 's landlord", may denote `name`, who is a landlord."""
        role = description.split()[-1]
        return lexicon.singularize(role) in self.roles[name] and {"'s", role}.isdisjoint(name.split())


def _get_indices(derivations: Iterable[Derivation]) -> set[int]:
    return {derivation.sentence_index for derivation in derivations if derivation.sentence_index is not None}


def _is_similar(known: Literal, needed: Literal) -> bool:
    """Whether `known` has most terms of `needed`, omits some of its words, or has another verb for its objects."""
    known_terms, needed_terms = get_terms(known.words), get_terms(needed.words)
    if len(known_terms & needed_terms) >= MIN_SHARED_FRACTION * len(needed_terms):
        return True
    if needed.is_noun and not known.is_noun and known.words == needed.words[:-1]:  # "full-time", "full-time staff"
        return True
    if known.is_noun or needed.is_noun:  # a member may be the "member of the club", but need not be a gold member
        return needed.words[: len(known.words) + 1] == (*known.words, "of")
    if known.words[0] == needed.words[0]:
        return known_terms <= needed_terms or "it" in known.words + needed.words
    return len(needed.words) > 1 and known.words[1:] == needed.words[1:]


def _is_contrast(literal: Literal, other: Literal) -> bool:
    """Whether the predicates differ in exactly one content word after the verb, as "use the oven" and "use the gym"."""
    if len(literal.words) != len(other.words) or literal.words[0] != other.words[0]:
        return False
    differences = [pair for pair in zip(literal.words, other.words, strict=True) if pair[0] != pair[1]]
    return len(differences) == 1 and not any(map(is_function_word, differences[0])) and not literal.quantity


def _get_unit(literal: Literal) -> Tokens:
    """The word after the number. An age has none."""
    return literal.words[literal.words.index(NUMBER) + 1 :][:1]


def _may_be_same_quantity(known: Literal, needed: Literal) -> bool:
    units = _get_unit(known), _get_unit(needed)
    return all(units) and (units[0] == units[1] or known.words[0] == needed.words[0] == "be")


def _may_satisfy(known: Literal, needed: Literal) -> bool:
    """Whether the polarity and the quantity of `known` would meet the condition `needed`."""
    if known.quantity and needed.quantity:
        return _get_unit(known) != _get_unit(needed) or known.quantity.entails(needed.quantity)
    return known.is_positive == needed.is_positive
