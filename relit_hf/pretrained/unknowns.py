"""Find the sentences that may decide a question for which the verifier has no proof."""

from collections import defaultdict

from .grammar.formulas import VARIABLE, iter_literals
from .relevance import get_asserted_terms, may_apply, refers_back
from .terms import covers_terms, get_literal_terms, get_terms
from .verification import Verification


def find_unread_on_goal(verification: Verification) -> tuple[int, ...]:
    """The unread or opaque sentences that could supply the question's predicate, or an unmet condition of it."""
    indices = sorted(
        [
            *verification.unread_indices,
            *(index for index in verification.opaque_indices if may_apply(verification, index)),
        ]
    )
    predicates = _find_needed_predicates(verification) if indices else []
    return tuple(
        index
        for index in indices
        if refers_back(verification, index)
        or any(covers_terms(get_asserted_terms(verification, index), terms) for terms in predicates)
    )


def _find_needed_predicates(verification: Verification) -> list[frozenset[int]]:
    """The terms of each literal of the goal, then of the unmet conditions of the rules that may conclude one."""
    literals = list(verification.goal_literals)
    subject = literals[0].subject if literals else VARIABLE
    rules_by_term = defaultdict(list)
    for rule in (rule for statement in verification.statements.values() for rule in statement.rules):
        for term in get_literal_terms(*rule.conclusions):
            rules_by_term[term].append(rule)
    for literal in literals:  # a queue, which grows during the loop
        for rule in (rule for term in get_terms(literal.words) for rule in rules_by_term.pop(term, ())):
            conditions = (condition for condition in iter_literals(rule.condition) if not condition.is_opaque)
            literals += [condition for condition in conditions if not verification.closure.prove(condition, subject)]
    return list({get_terms(literal.words) for literal in literals})
