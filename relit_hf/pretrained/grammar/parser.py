"""Parse a sentence into rules, with a closed list of constructions."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from . import lexicon
from .appositions import split_appositions
from .assertions import merge_statements, parse_assertion, parse_ellipsis
from .auxiliaries import ANY_NUMBER, BASE, Auxiliary
from .clauses import BARE, Clause, Entity, iter_subjects, parse_clause, parse_clauses, strip_commas
from .formulas import CAN, MUST, PLAIN, TRUE, VARIABLE, Literal, Rule, bind_subject, conjoin, iter_literals, negate
from .lexicon import AUXILIARIES, is_certain_verb
from .phrases import parse_predicate, parse_verb_phrase
from .scope import Scope, Statement
from .tokens import MAX_SENTENCE_LENGTH, Tokens, split_tokens, tokenize_sentence

_IF = (
    "if|whenever|when|once|as long as|so long as|provided that|provided|in case|every time|as soon as"
    "|(?<!of )(?<!at )(?<!for )any time|in the event that|on condition that"
)
_OPENING = re.compile(
    r"(?:(?:in addition|moreover|finally|of course|in fact|as it happens|by law|furthermore|additionally) ,"
    r"|(?:please note|note|remember|we know|suppose|keep in mind) that|(?:note|rule|fact) :|today|and|,) "
)
_CONDITION_FIRST = re.compile(rf"(?P<operator>{_IF}|in cases where|where|while|assuming that|assuming|unless) (.+)")
_CONCLUSION_FIRST = re.compile(
    rf"(.+?)(?<! is)(?<! are)(?<!^all) (?:, )?(?:but )?"
    rf"(?P<operator>only if|only when|unless|while(?= they| it| you)|{_IF}) (.+)"
)
_EXCEPTION = re.compile(
    r"(?:(?P<before>.+?) )?(?P<operator>except when|except if|but not if|except for|except|apart from|excluding"
    r"|with the exception of|other than) (?P<after>.+)"
)
_OVERRIDE_OPENING = re.compile(r"(?:however ,|but|as an exception ,|exception :) ")
_ELLIPSIS = re.compile(r"(.+?) (?:, )?(?:and so|(?<=, )as|nor|(?:and )?neither) (?:do|does|is|are|can|may|must) (.+)")
_NEGATED_ELLIPSIS = re.compile(
    r"(.+?) (?:, )?(?:but|while|whereas|;) (.+) (?P<verb>do|does|has|have|is|are|can|may) not"
)
_THEN = re.compile(r" (?:, )?(?:then|it follows that|that means|this implies that) ")
_MUST = "must|have to|has to|need to|needs to"
_PURPOSE_FIRST = re.compile(rf"(?:in order )?to (?P<purpose>.+?) , (?P<subject>.+?) (?:{_MUST}) (?P<duty>.+)")
_PURPOSE_LAST = re.compile(rf"(?P<subject>.+?) (?:{_MUST}) (?P<duty>.+?) (?:in order )?to (?P<purpose>.+)")
_PREREQUISITE = re.compile(r"(?P<subject>.+?) needs? (?P<duty>(?!to ).+?) (?:in order )?to (?P<purpose>.+)")
_PROHIBITION_WITHOUT = re.compile(
    r"((?:(?:nobody|no) (?:.+ )?(?:can|may)|.+ (?:(?:can|may|must) not|not (?:allowed|permitted) to)) .+)"
    r" without (an? .+)"
)
_FRONTED_ADJUNCT = re.compile(r"(?:at|in|on|during|after|before)(?: [\w'-]+){1,4} , (.+)")
_REQUIRED_OBJECT = re.compile(r"(an?(?: [\w-]+){1,3}) is (?:required|needed) to (.+)")
_GERUND_RULE = re.compile(r"being (.+) (?:means|implies|entails) (?:being (.+)|(?:that )?(you .+))")


@lru_cache(maxsize=2**12)
def parse_statement(sentence: str, referents: tuple[tuple[str, Entity], ...] = ()) -> Statement | None:
    """The meaning of `sentence`, or None if it is outside the grammar. `referents` are the previous sentence's."""
    tokens = tokenize_sentence(sentence)
    if not 1 < len(tokens) <= MAX_SENTENCE_LENGTH:
        return None
    text = " ".join(tokens)
    override = _OVERRIDE_OPENING.match(text)
    if opening := override or _OPENING.match(text):
        text = text[opening.end() :]
    statement = _parse_with_appositions(text, referents) or _parse_text(text, referents) or _parse_opaque_rule(text)
    return statement._replace(is_override=True) if statement and override else statement


def _parse_with_appositions(text: str, referents: Sequence[tuple[str, Entity]]) -> Statement | None:
    if "," not in text:
        return None
    tokens, appositions = split_appositions(split_tokens(text))
    if not appositions or not (statement := _parse_text(" ".join(tokens), referents)):
        return None
    merged = merge_statements([statement, *(parse_assertion(clause, ()) for clause in appositions)])
    return merged and statement._replace(rules=merged.rules, entities=tuple(dict.fromkeys(merged.entities)))


def _parse_opaque_rule(text: str) -> Statement | None:
    """Parse only the conclusion. The condition, or else the subject, becomes an opaque literal that is never proved."""
    tokens = split_tokens(text)
    if (match := _FRONTED_ADJUNCT.fullmatch(text)) and (statement := _parse_text(match[1])):
        return Statement((Rule(Literal(tokens, is_opaque=True), tuple(statement.conclusions)),))
    if not (lexicon.HEDGES | lexicon.PARTIAL_QUANTIFIERS | {":", "?"}).isdisjoint(tokens):
        return None
    if match := _CONDITION_FIRST.fullmatch(text):
        clauses = [parse_clause(conclusion) for _, conclusion in _iter_conditional_splits(match[2])]
    else:
        clauses = [parse_clause(split_tokens(match[1]))] if (match := _CONCLUSION_FIRST.fullmatch(text)) else []
    starts = (index for index in range(1, len(tokens)) if tokens[index - 1] not in lexicon.EMBEDDING_WORDS)
    verb_phrases = (tokens[index:] for index in starts if is_certain_verb(tokens[index]) and not match)
    predicates = [clause.predicate for clause in clauses if clause]
    predicates += filter(None, (parse_verb_phrase(verb_phrase, ANY_NUMBER) for verb_phrase in verb_phrases))
    conclusions = tuple(literal for predicate in predicates for literal in iter_literals(predicate))
    return Statement((Rule(Literal(tokens, is_opaque=True), conclusions),)) if conclusions else None


def _parse_text(text: str, referents: Sequence[tuple[str, Entity]] = ()) -> Statement | None:
    """Select the construction of a sentence, given as tokens joined by spaces."""
    if (match := _EXCEPTION.fullmatch(text)) and (statement := _parse_exception(match)):
        return statement
    if match := _ELLIPSIS.fullmatch(text):
        return parse_ellipsis(split_tokens(match[1]), split_tokens(match[2]))
    if (match := _NEGATED_ELLIPSIS.fullmatch(text)) and (
        statement := parse_ellipsis(split_tokens(match[1]), split_tokens(match[2]), match["verb"])
    ):
        return statement
    if match := _GERUND_RULE.fullmatch(text):
        text = f"if you are {match[1]} then {match[3] or f'you are {match[2]}'}"
    if match := _CONDITION_FIRST.fullmatch(text):
        splits = _iter_conditional_splits(match[2])
        statements = (_parse_conditional(match["operator"], *split, True, referents) for split in splits)
        return next(filter(None, statements), None)
    if match := _CONCLUSION_FIRST.fullmatch(text):
        return _parse_conditional(match["operator"], split_tokens(match[3]), split_tokens(match[1]), False, referents)
    if match := _PROHIBITION_WITHOUT.fullmatch(text):
        statement = _parse_conditional(
            "unless", split_tokens(f"they have {match[2]}"), split_tokens(match[1]), False, ()
        )
        if statement:  # the second parse answers "Can Bo enter without a pass?"
            return merge_statements([statement, parse_assertion(split_tokens(text), referents) or Statement(())])
    if text.startswith("only "):
        return _parse_only(split_tokens(text)[1:])
    if (match := _REQUIRED_OBJECT.fullmatch(text)) and not any(map(lexicon.is_person_noun, match[1].split()[-1:])):
        # "A van is required to stop" has the same form as "A permit is required to park", so both parses are kept.
        return merge_statements(
            [
                _parse_text(f"to {match[2]} , you must have {match[1]}"),
                parse_assertion(split_tokens(text), ()),
            ]
        )
    if match := _PURPOSE_FIRST.fullmatch(text):
        return _parse_requirement(match)
    match = _PURPOSE_LAST.fullmatch(text) or _PREREQUISITE.fullmatch(text)
    if match and (requirement := _parse_requirement(match)):
        # "Visitors must report to staff" has the same form as "Voters must register to vote", so both parses are kept.
        duty = parse_assertion(split_tokens(text), referents) if match["subject"] != "you" else None
        return Statement(requirement.rules + (duty.rules if duty else ()), requirement.entities)
    return parse_assertion(split_tokens(text), referents)


def _iter_conditional_splits(text: str) -> Iterator[tuple[Tokens, Tokens]]:
    """The candidate splits of the text after "if" into a condition and a conclusion."""
    if match := _THEN.search(text):
        yield split_tokens(text[: match.start()]), split_tokens(text[match.end() :])
        return
    tokens = split_tokens(text)
    boundaries = {","} if "," in tokens else lexicon.SUBJECT_PRONOUNS | {"you", "the"}
    for index in reversed(range(2, len(tokens))):
        if tokens[index] in boundaries:
            yield tokens[:index], strip_commas(tokens[index:])


def _parse_conditional(
    operator: str,
    condition_tokens: Tokens,
    conclusion_tokens: Tokens,
    is_condition_first: bool,
    referents: Sequence[tuple[str, Entity]],
) -> Statement | None:
    conditions, conclusions = parse_clauses(condition_tokens), parse_clauses(conclusion_tokens)
    if not conditions or not conclusions or any(clause.subject.quantifier == "no" for clause in conditions[1]):
        return None
    scope = Scope(referents)
    if is_condition_first:
        condition, conclusion = scope.bind_clauses(conditions), scope.bind_clauses(conclusions)
    else:
        conclusion, condition = scope.bind_clauses(conclusions), scope.bind_clauses(conditions)
    is_necessary, is_exception = operator.startswith("only"), operator == "unless"
    if scope.variable and not scope.is_variable_reused:
        is_in_condition = any(clause.subject is scope.variable for clause in conditions[1])
        is_existential = scope.variable.quantifier in ("some", "a") or scope.variable.tokens[0].startswith("any")
        is_existential &= is_in_condition or not (is_necessary or is_exception)  # "a tenant votes only if" is generic
        # The rule has one universal variable: "if someone ..." has that meaning, but "unless someone ..." does not.
        if is_in_condition != is_existential or (is_in_condition and (is_necessary or is_exception)):
            return None
    if is_necessary:
        return scope.create_statement(negate(condition), negate(conclusion))
    return scope.create_statement(negate(condition) if is_exception else condition, conclusion)


def _parse_exception(match: re.Match[str]) -> Statement | None:
    """Parse "members vote, except interns" as "members who are not interns vote, and those who are do not"."""
    before, after = (strip_commas(split_tokens(re.sub("[()]", ",", match[name] or ""))) for name in ("before", "after"))
    if match["operator"].endswith(("when", "if")):
        clause = parse_clause(after)
        splits = [(before, clause.predicate)] if clause and clause.subject.is_pronoun else []
    else:  # the rule may continue after the excepted group, preferably at an auxiliary verb or a comma
        stops = sorted(range(len(after), 0, -1), key=lambda stop: not {",", *AUXILIARIES} & set(after[stop : stop + 1]))
        splits = [
            (before + strip_commas(after[stop:]), subject.restriction)
            for stop in stops
            for subject, _ in iter_subjects(after[:stop])
            if subject.quantifier in (BARE, "every") and subject.restriction != TRUE
        ]
    for rule_tokens, exception in splits:
        text = " ".join(rule_tokens)
        statement = _parse_text(text) if rule_tokens and not _EXCEPTION.fullmatch(text) else None
        if statement and not statement.entities and len(statement.rules) == 1 and "only" not in rule_tokens:
            condition, conclusions = statement.rules[0]
            rules = [Rule(conjoin(condition, negate(exception)), conclusions)]
            if len(conclusions) == 1 and match["operator"] != "other than":
                rules.append(Rule(conjoin(condition, exception), tuple(iter_literals(negate(conclusions[0])))))
            return Statement(tuple(rules))
    return None


def _parse_only(tokens: Tokens) -> Statement | None:
    """Parse "only members can vote" as "whoever is not a member cannot vote"."""
    clause = parse_clause(tokens)
    if clause is None or clause.subject.quantifier not in (BARE, "a", "some") or clause.subject.restriction == TRUE:
        return None
    if clause.subject.possession:
        return None
    conclusions = [negate(clause.predicate)]
    if (
        isinstance(clause.predicate, Literal)
        and clause.predicate.words[0] == "get"
        and clause.predicate.modality == PLAIN
    ):
        conclusions.append(negate(clause.predicate._replace(modality=CAN)))
    return Scope().create_statement(negate(clause.subject.restriction), conjoin(*conclusions))


def _parse_requirement(match: re.Match[str]) -> Statement | None:
    """Parse "to vote, a member must be an adult" as "a member who is not an adult does not and cannot vote"."""
    purpose_tokens = split_tokens(match["purpose"])
    duty_tokens = ("have",) * (match.re is _PREREQUISITE) + split_tokens(match["duty"])
    subject = next((subject for subject, _ in iter_subjects(split_tokens(match["subject"]))), None)
    if not subject or subject.possession or subject.quantifier == "no" or not lexicon.is_base_verb(purpose_tokens[0]):
        return None
    purposes = [parse_predicate(Auxiliary(BASE, modality), purpose_tokens) for modality in (PLAIN, CAN)]
    duty = parse_verb_phrase(tuple("are" if token == "be" else token for token in duty_tokens), ANY_NUMBER)
    if duty is None or None in purposes or any(literal.modality == MUST for literal in iter_literals(duty)):
        return None
    scope = Scope()
    condition = negate(scope.bind_clause(Clause(subject, duty, duty_tokens)))
    name = VARIABLE if scope.variable else " ".join(entity.name for entity in scope.entities)
    conclusion = conjoin(*(negate(purpose) for purpose in purposes if purpose is not None))
    return scope.create_statement(condition, bind_subject(conclusion, name))
