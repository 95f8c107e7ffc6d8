"""Find the parsed sentences that contradict a proof or may withdraw part of it."""

from collections.abc import Sequence
from itertools import pairwise

from .entailments import expand_nouns
from .grammar import lexicon
from .grammar.formulas import CAN, MUST, PAST, PLAIN, TRUE, Literal, get_owner, negate
from .grammar.scope import Statement
from .grammar.tokens import split_tokens
from .relevance import may_apply, may_hold
from .terms import get_literal_terms, get_terms
from .verification import Verification


def find_conflicts(verification: Verification) -> tuple[int, ...]:
    """The sentences of the first proof step that is contradicted, and of its contradiction."""
    has_negative_step = any(not step.literal.is_positive for step in verification.proof_steps)
    candidates = [
        derivation
        for derivation in verification.related_derivations
        if has_negative_step or not derivation.literal.is_positive or derivation.literal.quantity
    ]
    for step in verification.proof_steps:
        opposites = verification.closure.prove(negate(step.literal)) or []
        opposites += [other for other in candidates if _may_conflict(step.literal, other.literal)]
        if opposites:
            indices = (derivation.sentence_index for derivation in (step, opposites[0]))
            return tuple(sorted({index for index in indices if index is not None}))
    return ()


def find_defeaters(verification: Verification) -> tuple[int, ...]:
    """The parsed sentences outside the proof that may withdraw part of it, such as "Ana's license was revoked"."""
    excluded_indices = {*verification.proof_indices, *verification.headings, *verification.overridden_indices}
    return tuple(
        index
        for index, statement in verification.statements.items()
        if index not in excluded_indices and _may_defeat(verification, index, statement)
    )


def _may_defeat(verification: Verification, index: int, statement: Statement) -> bool:
    tokens, conclusions = verification.tokens[index], statement.conclusions
    # A predicate that is a condition of some rule has its effect through that rule.
    terminal_literals = [
        literal for literal in conclusions if literal.words not in verification.closure.condition_words
    ]
    defeaters = [
        literal for literal in terminal_literals if _is_defeater(literal) or _is_antonym(verification, literal)
    ]
    name_words = tuple(word for entity in statement.entities for word in entity.name.split())
    if not lexicon.DISCOURSE_NOUNS.isdisjoint(map(lexicon.singularize, name_words or tokens[:2])):
        is_negative = not all(literal.is_positive for literal in conclusions)
        return bool(defeaters) or is_negative or tokens[0] in ("this", "that") or "apply" in conclusions[0].words
    if defeaters and _has_fired(verification, index):
        return True
    if statement.is_override and index - 1 in verification.proof_indices:
        return not _is_refuted(verification, statement)
    if any(_qualifies_goal(verification, index, literal) for literal in terminal_literals):
        return True
    if verification.has_rule_step and _may_be_exception(verification, index, terminal_literals):
        return True
    if statement.entities:
        objects = [literal for literal in defeaters if literal.words[0] != "be"]
        object_terms = get_terms(tuple(word for literal in objects for word in literal.words[1:]))
        return bool(defeaters) and (
            any(_is_mentioned(verification, entity.name) for entity in statement.entities)
            or bool(object_terms & verification.subject_terms)
        )
    related_defeaters = [literal for literal in defeaters if not _has_unrelated_object(verification, literal)]
    if any(literal.words[0] != "be" or lexicon.is_exclusion(literal.words[1]) for literal in related_defeaters):
        condition_terms = get_literal_terms(statement.rules[0].condition)
        if verification.has_rule_step and (
            condition_terms & verification.proof_terms or verification.goal_terms <= get_terms(tokens)
        ):
            return True
    return (bool(defeaters) or _is_opposed(verification, conclusions)) and may_hold(
        verification, statement.rules[0].condition
    )


def _has_fired(verification: Verification, index: int) -> bool:
    """Whether the sentence at `index` derives something about a subject of the proof, outside the proof."""
    return any(derivation.sentence_index == index for derivation in verification.related_derivations)


def _is_refuted(verification: Verification, statement: Statement) -> bool:
    """Whether the condition of each rule of `statement` is false of every subject of the proof."""
    refutations = [expand_nouns(negate(rule.condition)) for rule in statement.rules]
    return all(
        verification.closure.prove(formula, subject) for formula in refutations for subject in verification.subjects
    )


def _has_unrelated_object(verification: Verification, literal: Literal) -> bool:
    """Whether a defeater names what it withdraws, as "lose their deposit" does, and the proof does not mention that."""
    objects = literal.words[2 if literal.words[0] == "be" else 1 :]
    terms = get_terms(objects)
    return bool(terms) and terms.isdisjoint(verification.proof_terms) and lexicon.ANAPHORIC_OBJECTS.isdisjoint(objects)


def _may_be_exception(verification: Verification, index: int, conclusions: Sequence[Literal]) -> bool:
    """Whether a sentence with `conclusions` opposes a rule of the proof without repeating its predicate."""
    statement, goal_words = (
        verification.statements[index],
        {word for goal in verification.goal_literals for word in goal.words},
    )
    restrictions = [literal for literal in conclusions if literal.words[-1] not in goal_words]
    is_about_others = any(entity.is_proper_name for entity in statement.entities) and not may_apply(verification, index)
    if any(map(_is_anaphoric_restriction, restrictions)) and not is_about_others:
        return True
    denied_words = {lexicon.singularize(noun) for word, noun in pairwise(verification.tokens[index]) if word == "no"}
    verbs = {literal.words[0] for literal in statement.conclusions}
    if (
        denied_words & goal_words and verbs.isdisjoint(goal_words) and may_apply(verification, index)
    ):  # "no bonus is paid"
        return True
    kinds = {step.literal.words for step in verification.proof_steps if step.literal.is_noun}
    is_generic = any(entity.kind and entity.kind.words in kinds for entity in statement.entities)  # "the dog"
    return is_generic and statement.rules[0].condition != TRUE and _is_opposed(verification, statement.conclusions)


def _is_opposed(verification: Verification, conclusions: Sequence[Literal]) -> bool:
    """Whether one of `conclusions` would conflict with a proof step if it had that step's subject."""
    return any(
        _may_conflict(step.literal, literal._replace(subject=step.literal.subject))
        for literal in conclusions
        for step in verification.steps_by_verb.get((literal.words[0], not literal.is_positive), ())
    )


def _qualifies_goal(verification: Verification, index: int, literal: Literal) -> bool:
    """Whether a conclusion is about the question's predicate: "voting is for founders", or "Cy has no vote"."""
    is_fired = _has_fired(verification, index)
    if literal.words[0] == "be" and literal.modality == PLAIN and not lexicon.PREPOSITIONS.isdisjoint(literal.words):
        subject_terms = get_terms(verification.tokens[index]) - get_terms(literal.words)
        if subject_terms and subject_terms <= verification.goal_terms and verification.has_rule_step and not is_fired:
            return True
    if (
        literal.words[0] == "access"
        and not literal.is_positive
        and get_terms(literal.words[1:]) <= verification.goal_terms
    ):
        is_positive = any(step.literal.is_positive for step in verification.proof_steps if step.literal.modality == CAN)
        return is_positive and not _is_refuted(verification, verification.statements[index])  # it prevents any use
    goal_verbs = get_terms(tuple(goal.words[0] for goal in verification.goal_literals))
    if goal_verbs.isdisjoint(get_terms(literal.words[1:])):
        return False
    if literal.modality in (CAN, MUST) and not verification.goal_terms <= get_terms(verification.tokens[index]):
        return False  # "must sign the book" is not about booking a court
    return is_fired or not verification.subject_terms.isdisjoint(get_terms(literal.words))


def _is_antonym(verification: Verification, literal: Literal) -> bool:
    """Whether `literal` negates a word of the proof with a prefix, as "unpaid" does."""
    stems = {literal.words[-1].removeprefix(prefix) for prefix in ("un", "in", "non", "non-")} - {literal.words[-1]}
    return literal.is_positive and not stems.isdisjoint(verification.proof_words)


def _is_mentioned(verification: Verification, name: str) -> bool:
    """Whether a name denotes an object in the proof's predicates, or a possession of one of its subjects."""
    object_words = tuple(
        word for step in verification.proof_steps if not step.literal.is_noun for word in step.literal.words
    )
    owner, name_words = get_owner(name), split_tokens(name)
    if "'s" in name_words:
        return any(step.literal.subject == owner for step in verification.proof_steps)
    return not get_terms(name_words).isdisjoint(get_terms(object_words))


def _is_defeater(literal: Literal) -> bool:
    """Whether the predicate's verb, or the complement of its copula, withdraws something."""
    if literal.is_positive and literal.is_past_event and literal.words[0] in lexicon.CHANGE_VERBS:
        return True
    is_passive = literal.words[0] == "be" and any(map(lexicon.is_participle, literal.words[1:2]))
    has_particle = not lexicon.PARTICLES.isdisjoint(literal.words[1 + is_passive : 2 + is_passive])
    if literal.is_positive and has_particle and (literal.is_past_event or is_passive):
        return True
    head_words = literal.words[1:] if literal.words[0] == "be" else literal.words[:1]
    return literal.is_positive and literal.modality in (PLAIN, PAST) and any(map(lexicon.is_defeater, head_words[:2]))


def _is_anaphoric_restriction(literal: Literal) -> bool:
    """Whether the predicate withdraws or requires something that it does not name: "is excluded", "forfeits it"."""
    head, *objects = literal.words[literal.words[0] == "be" :] or literal.words
    if not lexicon.ANAPHORIC_OBJECTS.issuperset(set(objects) - lexicon.PREPOSITIONS):
        return False
    if not literal.is_positive:
        return head in lexicon.ENTITLEMENTS
    return head in lexicon.REQUIREMENTS or lexicon.is_exclusion(head) or (bool(objects) and _is_defeater(literal))


def _may_conflict(literal: Literal, other: Literal) -> bool:
    """Whether `other` may be an exception to `literal`, as "cannot swim on Sundays" is to "can swim"."""
    if literal.subject != other.subject:
        return False
    if literal.quantity and other.quantity and literal.words == other.words:  # two values of one measurement
        return literal.quantity.comparator == other.quantity.comparator == "=" and literal.words[0] == "be"
    if literal.is_positive == other.is_positive or literal.words[0] != other.words[0]:
        return False
    positive, negative = (literal, other) if literal.is_positive else (other, literal)
    if negative.modality != positive.modality and (negative.modality, positive.modality) != (CAN, MUST):
        return False
    if literal.words[0] == "be" and len(negative.words) > len(positive.words) and negative.is_noun:
        return False  # a car need not be a red car
    return set(literal.words) <= set(other.words) or (set(other.words) <= set(literal.words) and other is negative)
