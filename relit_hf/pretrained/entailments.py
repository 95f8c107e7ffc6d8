"""The literals that a literal entails by its wording alone."""

from collections.abc import Iterator

from .grammar import lexicon
from .grammar.formulas import CAN, NUMBER, OR, PLAIN, Formula, Junction, Literal, conjoin, map_literals, negate

# For each polarity, the words of the adjuncts that only strengthen a literal.
_UNIVERSAL_ADJUNCTS: dict[bool, list[tuple[str, ...]]] = {
    True: [("at", "all", "time")],
    False: [("under", "circumstance"), ("for", "reason")],
}
_ENTITLED, _ELIGIBLE = ("be", "entitled", "to"), ("be", "eligible", "for")


def iter_entailments(literal: Literal, is_definite: bool, is_fact: bool) -> Iterator[Literal]:
    """`is_definite` means that `literal` is the kind in an entity's name, and `is_fact` that no rule derived it."""
    entailments = [literal, *_iter_noun_entailments(literal, is_definite)]
    yield from entailments
    for entailed in () if is_definite else entailments:  # "Ana's child" may be an adult
        antonym = lexicon.ANTONYMS.get(entailed.words[-1])
        if antonym and entailed.is_positive and (entailed.modality, entailed.words[:-1]) == (PLAIN, ("be",)):
            yield Literal(("be", antonym), is_positive=False, subject=entailed.subject)
    if literal.is_opaque:
        return
    yield from _iter_entitlement_entailments(literal)
    yield from _iter_possession_entailments(literal, is_fact)
    yield from _iter_universal_entailments(literal)
    yield from _iter_role_entailments(literal, is_fact)
    if is_fact:
        yield from _iter_event_entailments(literal)
        yield from _iter_attribute_entailments(literal)


def _iter_universal_entailments(literal: Literal) -> Iterator[Literal]:
    """What holds "at all times" holds, and what is prohibited "under any circumstances" is prohibited."""
    for adjunct in _UNIVERSAL_ADJUNCTS[literal.is_positive]:
        if literal.words[1:][-len(adjunct) :] == adjunct and not literal.quantity:
            yield literal._replace(words=literal.words[: -len(adjunct)])


def _iter_role_entailments(literal: Literal, is_fact: bool) -> Iterator[Literal]:
    """Whoever works as a nurse is a nurse. Whoever becomes a member, or is placed in a group, by a rule is so."""
    if not literal.is_positive or literal.modality != PLAIN or literal.quantity:
        return
    is_placed = literal.words[:3] == ("be", "placed", "in") and not is_fact
    if is_placed or (literal.words[:2] == ("work", "as") and not literal.is_past_event):
        yield Literal(("be", *literal.words[2:]), subject=literal.subject)
    elif literal.words[0] == "become" and not is_fact:
        yield Literal(("be", *literal.words[1:]), subject=literal.subject)


def _iter_event_entailments(literal: Literal) -> Iterator[Literal]:
    """A fact about an event also holds without its trailing adjuncts: "was paid by card" entails "was paid"."""
    words = literal.words
    is_event = words[0] != "be" or (len(words) > 1 and lexicon.is_participle(words[1]))
    is_range = literal.quantity is not None and literal.quantity.comparator != "="
    if is_event and literal.is_positive and literal.modality == PLAIN and not (literal.is_noun or is_range):
        for index in range(2, len(words)):
            has_same_quantity = (NUMBER in words[:index]) == (NUMBER in words)
            is_adjunct = words[index] in lexicon.ADJUNCT_OPENERS and not any(map(lexicon.is_privative, words[index:]))
            if (
                is_adjunct
                and (index + 1 < len(words) or words[index] not in lexicon.PREPOSITIONS)
                and has_same_quantity
            ):
                yield literal._replace(words=words[:index])


def _iter_entitlement_entailments(literal: Literal) -> Iterator[Literal]:
    """Whoever is entitled to a thing is eligible for it and gets it. Whoever is not eligible cannot get it."""
    prefix, benefit = literal.words[:3], literal.words[3:]
    if not benefit or literal.modality != PLAIN or literal.quantity:
        return
    if prefix == (_ENTITLED if literal.is_positive else _ELIGIBLE):
        yield literal._replace(words=(*(_ELIGIBLE if literal.is_positive else _ENTITLED), *benefit))
        yield from (literal._replace(words=("get", *benefit), modality=modality) for modality in (CAN, PLAIN))


def _iter_possession_entailments(literal: Literal, is_fact: bool) -> Iterator[Literal]:
    """Whoever holds a permit has one and is a permit holder. Whoever gets a thing by a rule has it."""
    verb, objects = literal.words[0], literal.words[1:]
    if not objects or literal.quantity or literal.is_past_event:
        return
    if verb == "access" and literal.modality == CAN and not literal.is_positive:
        yield from (literal._replace(words=(other_verb, *objects)) for other_verb in ("get", "use"))
    if literal.modality != PLAIN:
        return
    if verb in ("hold", "have") and objects[-1] in lexicon.DOCUMENTS and lexicon.PREPOSITIONS.isdisjoint(objects):
        yield literal._replace(words=("have" if verb == "hold" else "hold", *objects))
        yield literal._replace(words=("be", *objects, "holder"), is_noun=True)
    if verb == "get" and literal.is_positive and not is_fact:
        yield literal._replace(modality=CAN)
        yield literal._replace(words=("have", *objects))
        yield literal._replace(words=(*_ELIGIBLE, *objects))


def _iter_attribute_entailments(literal: Literal) -> Iterator[Literal]:
    """ "Jun has an income of $5" and "Jun's income is $5" entail each other."""
    owner, _, attribute = literal.subject.partition(" 's ")
    if literal.quantity and literal.words[0] == "have" and (index := literal.words.index(NUMBER)) > 1:
        attribute = " ".join(literal.words[1:index])
        yield literal._replace(words=("be", *literal.words[index:]), subject=f"{literal.subject} 's {attribute}")
    elif attribute and literal.words[:2] == ("be", NUMBER):
        yield literal._replace(words=("have", *attribute.split(), *literal.words[1:]), subject=owner)


def _iter_noun_entailments(literal: Literal, is_definite: bool) -> Iterator[Literal]:
    """A red car is red and is a car, but a former manager is not a manager, and a small elephant is not small."""
    if not (literal.is_noun and literal.is_positive):
        return
    _, *modifiers, head = literal.words
    for index, modifier in enumerate(modifiers):
        is_adjective = lexicon.is_adjective(modifier)
        is_unlisted_participle = lexicon.is_participle(modifier) and modifier not in lexicon.QUALIFYING_PARTICIPLES
        if is_adjective and modifier not in lexicon.RELATIVE_MODIFIERS and not is_definite:
            yield literal._replace(words=("be", modifier), is_noun=False)
        is_role = lexicon.is_person_noun(head) and not is_unlisted_participle  # a council officer is an officer
        if lexicon.is_privative(modifier) or not (
            is_definite or is_role or (is_adjective and not is_unlisted_participle)
        ):
            return
        yield literal._replace(words=("be", *modifiers[index + 1 :], head))


def expand_nouns(formula: Formula) -> Formula:
    """Let "is red" and "is a car" together satisfy the condition "is a red car"."""

    def expand_noun(literal: Literal) -> Formula:
        if not literal.is_noun or len(literal.words) < 3:
            return literal
        is_role = lexicon.is_person_noun(literal.words[-1])
        if is_role and literal.is_positive and not lexicon.ROLE_MODIFIERS.isdisjoint(literal.words):
            return literal
        parts = conjoin(*(Literal(("be", word), subject=literal.subject) for word in literal.words[1:]))
        return Junction(OR, (literal, parts if literal.is_positive else negate(parts)))

    return map_literals(formula, expand_noun)
