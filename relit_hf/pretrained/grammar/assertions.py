"""Parse the sentences without a conditional clause: facts, and rules whose subject is their condition."""

from collections.abc import Sequence

from ...text.english import get_lemmas
from . import lexicon
from .clauses import BARE, Clause, Entity, Subject, iter_subjects, parse_clause, parse_clauses
from .formulas import OR, TRUE, Literal, get_owner, negate
from .lexicon import COPULAS, PREPOSITIONS, is_participle
from .scope import Scope, Statement, find_referents
from .tokens import Tokens


def parse_assertion(tokens: Tokens, referents: Sequence[tuple[str, Entity]]) -> Statement | None:
    """Parse facts, or a rule whose subject is its condition."""
    coordination = parse_clauses(tokens)
    if coordination is None or coordination[0] == OR or not all(map(_is_assertable, coordination[1])):
        return None
    clauses = coordination[1]
    if len(clauses) > 1 and all(clause.subject.quantifier is not None for clause in clauses):  # independent rules
        return merge_statements([_create_assertion(clause) for clause in clauses])
    scope = Scope(referents)
    statement = scope.create_statement(TRUE, scope.bind_clauses(coordination))
    if statement is None or (scope.variable and scope.entities):
        return None
    if len({get_owner(entity.name) for entity in scope.entities}) != 1 or scope.has_possessed_person:
        return statement
    subject = Subject(clauses[0].subject.tokens, (scope.entities[0],))
    verb_phrases = tuple(token for clause in clauses for token in clause.verb_phrase)
    pronouns = ("he", "she", "it") if len(set(scope.entities)) == 1 else ("he", "she")
    referents = [
        referent for referent in find_referents(Clause(subject, TRUE, verb_phrases)) if referent[0] in pronouns
    ]
    return statement._replace(referents=tuple(referents))


def _is_assertable(clause: Clause) -> bool:
    """False for an indefinite subject that may mean one instance, as in "a manager signed" or "someone is late"."""
    subject, (verb, following, *_) = clause.subject, (*clause.verb_phrase, "")
    if subject.quantifier not in (BARE, "a", "some"):
        return True
    if not lexicon.RELATIVE_PRONOUNS.isdisjoint(subject.tokens):
        return True
    is_perfect = verb in ("has", "have") and is_participle(following)
    is_past = verb in ("was", "were", "did") or (is_participle(verb) and not lexicon.is_base_verb(verb))
    is_episode = verb in COPULAS and lexicon.is_gerund(following) and "ADJ" not in get_lemmas(following)
    if subject.quantifier == "a":
        is_episode |= verb in COPULAS and (following in PREPOSITIONS or lexicon.is_gerund(following))
        is_episode |= len(subject.tokens) == 2 and not lexicon.EPISODIC_PREDICATES.isdisjoint((verb, following))
    return subject.quantifier != "some" and not (is_perfect or is_past or is_episode)


def _create_assertion(clause: Clause) -> Statement | None:
    scope = Scope()
    return scope.create_statement(TRUE, scope.bind_clause(clause))


def parse_ellipsis(clause_tokens: Tokens, subject_tokens: Tokens, negated_verb: str = "") -> Statement | None:
    """Parse "members vote, and so do guests" as two rules. `negated_verb` is the "do" of "but guests do not"."""
    clause = parse_clause(clause_tokens)
    subject = next((subject for subject, _ in iter_subjects(subject_tokens)), None)
    if not clause or not subject or clause.subject.quantifier == "no" or not _is_assertable(clause):
        return None
    if not isinstance(clause.predicate, Literal):  # the ellipsis may repeat only the last predicate
        return None
    second_clause = clause._replace(subject=subject)
    if negated_verb:
        if not clause.predicate.is_positive or _get_auxiliary_class(negated_verb) != _get_auxiliary_class(
            clause.verb_phrase[0]
        ):
            return None
        second_clause = second_clause._replace(predicate=negate(clause.predicate))
    return merge_statements([_create_assertion(clause), _create_assertion(second_clause)])


def _get_auxiliary_class(verb: str) -> str:
    """The auxiliary verb that stands for `verb` in an ellipsis."""
    if verb in ("is", "are"):
        return "be"
    if verb in lexicon.MODALS | lexicon.COPULAS:
        return "can" if verb == "may" else verb
    return "do"


def merge_statements(statements: Sequence[Statement | None]) -> Statement | None:
    parsed = list(filter(None, statements))
    rules = tuple(rule for statement in parsed for rule in statement.rules)
    entities = tuple(entity for statement in parsed for entity in statement.entities)
    return Statement(rules, entities) if len(parsed) == len(statements) else None
