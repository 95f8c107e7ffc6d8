"""Find the sentences that were not fully analyzed and may bear on a proof."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from ..text.lists import NEUTRAL_HEADING_WORDS
from .grammar import lexicon
from .grammar.formulas import AND, TRUE, Formula, Junction, iter_literals
from .headings import SCOPE_PREPOSITIONS, is_neutral, is_qualifier, is_question_heading
from .terms import get_literal_terms, get_terms
from .verification import Verification
from .word_roles import QUESTION

_CONTINUATION_WORDS = frozenset("both neither nor so not never unless".split())


def find_unread_on_proof(verification: Verification) -> tuple[int, ...]:
    """The unread sentences that share a term with the proof or refer to it, and the headings that limit it."""
    candidates = {*verification.unread_indices, *verification.opaque_indices, *verification.suspect_indices}
    candidates -= {*verification.proof_indices, *verification.headings, QUESTION}
    indices = [index for index in candidates if _affects_proof(verification, index)]
    return tuple(sorted([*indices, *_iter_limiting_headings(verification)]))


def _affects_proof(verification: Verification, index: int) -> bool:
    tokens, terms = verification.tokens[index], get_terms(verification.tokens[index])
    is_restrictive = not lexicon.RESTRICTIONS.isdisjoint(tokens) or any(map(lexicon.is_defeater, tokens))
    if index in verification.opaque_indices:
        return _opaque_sentence_affects_proof(verification, index, is_restrictive)
    if index in verification.statements:  # the network's label suggests a wrong parse, which may hide a conflict
        return (
            is_restrictive
            and verification.has_rule_step
            and verification.goal_terms <= terms
            and may_apply(verification, index)
        )
    if is_restrictive and (
        tokens[0] == "no" or terms & verification.related_terms or any(map(lexicon.is_exclusion, tokens))
    ):
        return True
    is_anaphoric = not lexicon.THIRD_PERSON_PRONOUNS.isdisjoint(tokens) and index - 1 in verification.proof_indices
    return is_anaphoric or refers_back(verification, index) or bool(terms & verification.proof_terms)


def _opaque_sentence_affects_proof(verification: Verification, index: int, is_restrictive: bool) -> bool:
    """Its conclusions are checked for conflicts elsewhere, so only its unanalyzed words matter here."""
    tokens, statement, terms = (
        verification.tokens[index],
        verification.statements[index],
        get_asserted_terms(verification, index),
    )
    kind_terms = get_literal_terms(*(step.literal for step in verification.proof_steps if step.literal.is_noun))
    if refers_back(verification, index) or get_terms(tokens) & (verification.subject_terms - kind_terms):
        return True
    if not may_apply(verification, index):
        return False
    if not lexicon.THIRD_PERSON_PRONOUNS.isdisjoint(tokens[:2]) and index - 1 in verification.proof_indices:
        return True
    if not verification.has_rule_step:  # a general rule can contradict a stated fact, but is no exception to it
        return is_restrictive and verification.goal_terms <= terms
    if verification.goal_terms <= terms or get_literal_terms(*statement.conclusions) & kind_terms:
        return True
    is_related = terms & (verification.proof_terms - kind_terms) or (
        statement.entities and terms & verification.related_terms
    )
    return is_restrictive and (bool(is_related) or any(map(lexicon.is_exclusion, tokens)))


def _iter_limiting_headings(verification: Verification) -> Iterator[int]:
    titles = [index for index in verification.headings if not is_neutral(verification.tokens[index])]
    last_word_counts = Counter(verification.tokens[index][-1] for index in titles)
    for index, stop in zip(titles, [*titles[1:], len(verification.tokens)], strict=False):
        words = tuple(
            token.lower() for token in verification.tokens[index] if token.lower() not in NEUTRAL_HEADING_WORDS
        )
        is_remark = index + 1 == len(verification.tokens) or index + 1 in titles  # it introduces nothing
        is_qualified = any(
            is_qualifier(word)
            for word in words
            if word[0] == "#" or not get_terms((word,)) <= verification.statement_terms  # otherwise it names the topic
        )
        is_scoped = not SCOPE_PREPOSITIONS.isdisjoint(words) and not is_question_heading(verification.tokens[index])
        is_scoped |= last_word_counts[verification.tokens[index][-1]] > 1
        heads = [word for word, following in pairwise((*words, ":")) if following == ":"]
        is_scoped |= any(lexicon.is_person_noun(word) and lexicon.is_plural(word) for word in heads)
        is_scoped |= len(words) > 1 and words[-1] in lexicon.SCOPE_NOUNS
        governed = [other for other in verification.proof_indices if index < other < stop]
        rules = [other for other in governed if verification.statements[other].rules[0].condition != TRUE]
        rules += [other for other in governed if not verification.statements[other].entities]
        is_scope_missing = any(get_terms(words).isdisjoint(get_terms(verification.tokens[other])) for other in rules)
        is_comment = is_remark and (is_qualified or index > min(verification.proof_indices, default=0))
        if is_comment or (is_qualified and governed) or (is_scoped and is_scope_missing):
            yield index


def get_asserted_terms(verification: Verification, index: int) -> frozenset[int]:
    """The terms of a sentence outside its analyzed conditions. A condition counts if it hides a restriction."""
    if not (statement := verification.statements.get(index)):
        return get_terms(verification.tokens[index])
    conditions = (literal for rule in statement.rules for literal in iter_literals(rule.condition))
    restrictions = [literal for literal in conditions if not lexicon.RESTRICTIONS.isdisjoint(literal.words)]
    return get_literal_terms(*statement.conclusions, *restrictions)


def refers_back(verification: Verification, index: int) -> bool:
    tokens = verification.tokens[index]
    if not get_terms(tokens) or "that" in tokens[:2] or tokens[0] in _CONTINUATION_WORDS:
        return True
    is_elliptical = tokens[-1] in lexicon.AUXILIARIES | lexicon.NEGATIONS  # "Bo is not"
    is_fragment = (tokens[0] == "only" or is_elliptical) and index not in verification.statements
    return is_fragment or not lexicon.ANAPHORS.isdisjoint(map(lexicon.singularize, tokens))


def may_apply(verification: Verification, index: int) -> bool:
    """Whether a parsed sentence may be about a subject of the question or the proof."""
    statement = verification.statements[index]
    if not statement.entities:
        return any(may_hold(verification, rule.condition) for rule in statement.rules)
    is_about_names = all(entity.is_proper_name for entity in statement.entities)
    is_fact = all(rule.condition == TRUE for rule in statement.rules)
    names = {entity.name for entity in statement.entities}
    is_related = bool(
        names & verification.subjects or verification.subject_terms & get_terms(verification.tokens[index])
    )
    return is_related or not (is_fact and is_about_names)


def may_hold(verification: Verification, condition: Formula) -> bool:
    """Whether `condition` may hold in other words: a member who "owes a fine" may be one who "has fines"."""
    if isinstance(condition, Junction):
        return (all if condition.connective == AND else any)(
            may_hold(verification, operand) for operand in condition.operands
        )
    if condition.is_opaque:
        return True
    if condition.quantity or condition.words[0] not in ("be", "have"):
        return any(verification.closure.prove(condition, subject) for subject in verification.subjects)
    is_compound = condition.is_noun and len(condition.words) > 2  # a gold member need not be a junior member
    return any(
        not get_terms(condition.words[: -1 if is_compound else None]).isdisjoint(get_terms(derivation.literal.words))
        for derivation in (*verification.proof_steps, *verification.related_derivations)
        if derivation.literal.is_positive == condition.is_positive
    )
