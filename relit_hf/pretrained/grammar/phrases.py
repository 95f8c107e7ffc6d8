"""Parse verb phrases and noun phrases into formulas. Each parser returns None for input outside the grammar."""

from functools import lru_cache

from . import lexicon
from .auxiliaries import ANY_NUMBER, BASE, COMPLEMENT, INFLECTED, PERFECT, PLURAL, SINGULAR, Auxiliary, is_finite_verb
from .conjuncts import Conjunct, split_conjuncts, split_verb_phrase
from .formulas import (
    AND,
    OR,
    PAST,
    PLAIN,
    TRUE,
    VARIABLE,
    Formula,
    Literal,
    bind_subject,
    conjoin,
    join_formulas,
    negate,
)
from .lexicon import (
    AUXILIARIES,
    CONJUNCTIONS,
    DETERMINERS,
    GENERIC_NOUNS,
    INDEFINITE_ARTICLES,
    NEGATIONS,
    OPERATORS,
    PREPOSITIONS,
    RELATIVE_PRONOUNS,
    is_gerund,
    is_participle,
    is_plural,
    lemmatize_verb,
    singularize,
)
from .literals import create_literal, create_opaque_literal
from .tokens import Tokens, parse_quantity


def _parse_complement(tokens: Tokens, modality: str) -> Formula | None:
    """Parse what follows a copula."""
    if len(tokens) == 1 and tokens[0].isalpha() and tokens[0] not in AUXILIARIES | NEGATIONS:
        return (
            Literal(("be", tokens[0]), modality) if tokens[0] in OPERATORS else create_literal("be", tokens, modality)
        )
    if not tokens or tokens[0] in CONJUNCTIONS:
        return None
    if tokens[0] in ("someone", "something") and modality == PLAIN:
        return parse_noun_phrase(("thing", *tokens[1:]), SINGULAR)
    has_article = tokens[0] in INDEFINITE_ARTICLES
    is_bare_plural = not has_article and PREPOSITIONS.isdisjoint(tokens[:2]) and is_plural(tokens[1 % len(tokens)])
    is_bare_plural &= tokens[0] not in lexicon.GRANT_PARTICIPLES  # "are issued keys"
    if modality == PLAIN and (has_article or (is_bare_plural and tokens[0].isalpha() and tokens[0] != "the")):
        noun_phrase = parse_noun_phrase(tokens[has_article:], SINGULAR if has_article else PLURAL, is_complement=True)
        if noun_phrase not in (None, TRUE):
            return noun_phrase
    return create_literal("be", tokens, modality)


def _parse_continuing_role(tokens: Tokens) -> Formula:
    """Whoever has been "a member for two years" is still a member. `tokens` follow "has been"."""
    index = next((index for index, token in enumerate(tokens) if token in ("for", "since")), 0)
    if not index or not any(map(parse_quantity, tokens[index + 1 : index + 2])):
        return TRUE
    is_role = tokens[0] in INDEFINITE_ARTICLES or is_plural(tokens[index - 1])
    return (is_role and _parse_complement(tokens[:index], PLAIN)) or TRUE


def parse_predicate(auxiliary: Auxiliary, tokens: Tokens) -> Formula | None:
    """Parse the remainder of one verb phrase after its `auxiliary`."""
    if not tokens:
        return None
    is_positive = auxiliary.is_positive
    predicate: Formula | None = None
    if auxiliary.form == COMPLEMENT and tokens[0] == "the" and not is_positive:  # "not the cook" may be another cook
        predicate = create_opaque_literal("be", tokens, auxiliary.modality)
    elif tokens[0] == "only" and auxiliary.form == BASE:
        predicate = create_opaque_literal("only", tokens[1:], auxiliary.modality)
    elif auxiliary.form == COMPLEMENT:
        predicate = _parse_complement(tokens, auxiliary.modality)
        if predicate and auxiliary.is_perfect and is_positive:
            predicate = conjoin(predicate, _parse_continuing_role(tokens))
    elif tokens[0] == "be":
        predicate = create_literal("be", tokens[1:], auxiliary.modality)
    elif tokens[0] not in (OPERATORS | DETERMINERS) - {"has", "had", "do", "does", "did"} and tokens[0][0].isalpha():
        verb = tokens[0] if auxiliary.form == BASE else lemmatize_verb(tokens[0]) or tokens[0]
        has_no = tokens[1:2] == ("no",) and is_positive and auxiliary.modality in (PLAIN, PAST, PERFECT)
        predicate = create_literal(verb, tokens[1 + has_no :], auxiliary.modality)
        is_positive = is_positive and not has_no
    return predicate if is_positive or predicate is None else negate(predicate)


@lru_cache(maxsize=2**12)
def parse_verb_phrase(tokens: Tokens, number: str) -> Formula | None:
    """Parse one finite verb phrase, or several coordinated ones."""
    conjuncts = split_verb_phrase(tokens, number)
    return None if conjuncts is None else _join_conjuncts(conjuncts)


def _join_conjuncts(conjuncts: list[Conjunct]) -> Formula | None:
    """ "And" and "or" can be mixed only as in "A and either B or C"."""
    predicates = [parse_predicate(conjunct.auxiliary, conjunct.tokens) for conjunct in conjuncts]
    operands = [predicate for predicate in predicates if predicate is not None]
    conjunctions = [AND if conjunct.conjunction == "but" else conjunct.conjunction for conjunct in conjuncts[1:]]
    if len(operands) < len(predicates) or conjunctions[-1:] == [","] or not {AND, OR, ","}.issuperset(conjunctions):
        return None
    start = next((index for index, conjunct in enumerate(conjuncts) if conjunct.opens_disjunction), 0)
    if OR not in conjunctions:
        return None if conjuncts[start].opens_disjunction else conjoin(*operands)
    if OR in conjunctions[:start] or AND in conjunctions[start:]:
        return None
    return conjoin(*operands[:start], join_formulas(OR, operands[start:]))


@lru_cache(maxsize=2**12)
def parse_noun_phrase(tokens: Tokens, number: str, is_complement: bool = False) -> Formula | None:
    """Parse a noun phrase without its determiner, as in "new cooks with a key who work nights"."""
    clause_start = next((index for index, token in enumerate(tokens) if token in RELATIVE_PRONOUNS), len(tokens))
    head_stop = next(
        (index for index in range(1, clause_start) if _starts_postmodifier(tokens[:clause_start], index)), clause_start
    )
    postmodifier = tokens[head_stop:clause_start]
    if not head_stop or _is_attachment_ambiguous(postmodifier, tokens[clause_start:]):
        return None
    if postmodifier[:1] == ("of",) and not any(map(parse_quantity, postmodifier[:2])):  # "friends of members"
        parts: list[Formula | None] = [create_literal("be", tokens[:clause_start])]
    elif _is_privative_postmodifier(postmodifier, is_complement):
        parts = [create_literal("be", tokens[:clause_start])]
    else:
        parts = [_parse_nominals(tokens[:head_stop], number), _parse_postmodifier(postmodifier, is_complement)]
    if tokens[clause_start:][:1] == ("whose",):
        parts.append(_parse_possession(tokens[clause_start + 1 :]))
    elif clause_start < len(tokens):
        parts.append(parse_verb_phrase(tokens[clause_start + 1 :], number))
    formulas = [part for part in parts if part is not None]
    return conjoin(*formulas) if len(formulas) == len(parts) else None


def _is_privative_postmodifier(tokens: Tokens, is_complement: bool) -> bool:
    """Whether the noun before `tokens` does not apply now: "a manager in training", "a member from next week"."""
    if is_complement and tokens[:1] in (("from",), ("in",)) and not lexicon.OTHER_TIMES.isdisjoint(tokens):
        return True
    return tokens[:1] in (("at",), ("in",)) and any(map(lexicon.is_privative, tokens))


def _is_attachment_ambiguous(postmodifier: Tokens, relative_clause: Tokens) -> bool:
    """Whether `relative_clause` may modify the last noun of `postmodifier`: "parents of children who are sick"."""
    if len(postmodifier) < 2 or len(relative_clause) < 2:
        return False
    noun, (pronoun, verb, *_) = postmodifier[-1], relative_clause
    if pronoun in ("who", "whose"):
        is_antecedent = lexicon.is_person_noun(noun) or noun in lexicon.PERSON_VARIABLES | {"people"}
    else:
        is_antecedent = not any(map(parse_quantity, postmodifier[-2:]))
    return is_antecedent and (pronoun == "whose" or is_finite_verb(verb, PLURAL if is_plural(noun) else SINGULAR))


def _parse_possession(tokens: Tokens) -> Formula | None:
    """Parse what follows "whose", as in "rent is overdue"."""
    index = next((index for index, token in enumerate(tokens) if token in AUXILIARIES), 1)
    predicate = parse_verb_phrase(tokens[index:], ANY_NUMBER) if index and CONJUNCTIONS.isdisjoint(tokens) else None
    return predicate and bind_subject(predicate, " ".join((VARIABLE, "'s", *tokens[:index])).lower())


def _starts_postmodifier(tokens: Tokens, index: int) -> bool:
    previous, token, following = tokens[index - 1], tokens[index], (*tokens, "")[index + 1]
    if token in CONJUNCTIONS or previous in CONJUNCTIONS:
        return False
    if token in PREPOSITIONS or parse_quantity(token) or (token == "worth" and parse_quantity(following)):
        return True
    if is_participle(token) or is_gerund(token):
        has_argument = following in PREPOSITIONS | DETERMINERS or parse_quantity(following) is not None
        return is_plural(previous) or previous in GENERIC_NOUNS or has_argument
    is_complete = is_plural(previous) or previous in GENERIC_NOUNS
    return is_complete and not is_plural(token) and following in PREPOSITIONS


def _parse_postmodifier(tokens: Tokens, is_complement: bool = False) -> Formula | None:
    if not tokens:
        return TRUE
    if tokens[:2] == ("with", "no"):
        tokens = ("without", *tokens[2:])
    if tokens[0] in ("with", "without"):
        possession: Formula | None = create_literal("have", tokens[1:]) if tokens[1:] else None
        if tokens[0] == "with" and not lexicon.CONJUNCTIONS.isdisjoint(tokens) and tokens[1] in INDEFINITE_ARTICLES:
            possession = parse_verb_phrase(("has", *tokens[1:]), SINGULAR)  # "with a ticket or a pass"
        return possession if tokens[0] == "with" or possession is None else negate(possession)
    if is_gerund(tokens[0]):  # either aspect meets "cooks working nights", and "is a cook working nights" has both
        simple, progressive = (parse_predicate(Auxiliary(form), tokens) for form in (INFLECTED, COMPLEMENT))
        return simple and progressive and join_formulas(AND if is_complement else OR, (simple, progressive))
    if "with" in tokens and (
        tokens[0] in PREPOSITIONS or (parse_quantity(tokens[0]) and tokens[1] == "with")
    ):  # "from overseas with a visa"
        first, second = (_parse_postmodifier(part) for part in _split_before(tokens, "with"))
        return None if first is None or second is None else conjoin(first, second)
    if tokens[-1] in PREPOSITIONS - {"over"}:
        return None
    return parse_verb_phrase(("is", *tokens), SINGULAR) if "to" in tokens[1:2] else create_literal("be", tokens)


def _split_before(tokens: Tokens, token: str) -> tuple[Tokens, Tokens]:
    return tokens[: tokens.index(token)], tokens[tokens.index(token) :]


def _parse_nominals(tokens: Tokens, number: str) -> Formula | None:
    """Parse coordinated nouns ("nurses and doctors"), or coordinated adjectives and a noun ("red, big things")."""
    is_reserved = (OPERATORS | DETERMINERS | PREPOSITIONS | lexicon.PARTIAL_QUANTIFIERS).__contains__
    groups = [words for _, words in split_conjuncts(tokens)]
    if not all(groups) or any(is_reserved(token) or not (token[0].isalnum() or token == ",") for token in tokens):
        return None
    *leading, last = groups
    if all(is_plural(words[-1]) for words in leading) or (number == SINGULAR and len(last) == 1 and OR in tokens):
        modifiers = groups[0][:-1]  # they may apply to every noun, as in "senior nurses and doctors"
        return join_formulas(OR, [_create_noun(words if words[1:] else modifiers + words) for words in groups])
    if len(last) < 2 or any(len(words) > 1 for words in leading):
        return None
    adjectives = [Literal(("be", singularize(words[0]))) for words in (*leading, last)]
    return conjoin(join_formulas(OR if OR in tokens else AND, adjectives), _create_noun(last[1:]))


def _create_noun(tokens: Tokens) -> Formula:
    *modifiers, head = (singularize(token.lower()) for token in tokens)
    if head.startswith("non-") and lexicon.is_person_noun(head) and not modifiers:
        return Literal(("be", head.removeprefix("non-")), is_positive=False, is_noun=True)
    if head in GENERIC_NOUNS and len(modifiers) < 2:
        return conjoin(*(Literal(("be", modifier)) for modifier in modifiers))
    return Literal(("be", *modifiers, head), is_noun=True)
