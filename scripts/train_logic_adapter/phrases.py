"""Rendering one predicate: as a verb phrase, in a question, or as part of a noun phrase."""

import re
from dataclasses import dataclass
from random import Random

from relit_hf.text.english import NUMBER_WORDS

from .lexicon import inflect_word
from .logic import Predicate

SINGULAR, PLURAL, FIRST = range(3)  # how a verb agrees with its subject; "you" takes the plural
VERB_FORMS = {
    "BE": ("is", "are", "am"),
    "WAS": ("was", "were", "was"),
    "DO": ("does", "do", "do"),
    "HAVE": ("has", "have", "have"),
    "NEED": ("needs", "need", "need"),
}
# For each style: the affirmative and the negative auxiliaries. Repetition sets the sampling weight.
AUXILIARIES = {
    "can": (
        "can|can|can|can|may|may|BE allowed to|BE permitted to|BE able to|BE entitled to|BE free to"
        "|can|may|BE authorized to",
        "cannot|cannot|can not|can not|may not|must not|BE not allowed to|BE not permitted to|BE not able to"
        "|BE unable to|BE forbidden to|can never|may never|cannot|cannot|BE not allowed to|must not|shall not"
        "|should not|must never|BE prohibited from|BE prohibited from|BE barred from|BE banned from|BE forbidden from"
        "|BE not authorized to|BE not entitled to|BE never allowed to|can no longer|BE no longer allowed to",
    ),
    "must": (
        "must|must|must|must|HAVE to|HAVE to|NEED to|BE required to|should|shall|BE obliged to|must|BE obligated to",
        "DO not have to|DO not have to|DO not need to|need not|BE not required to|DO not have to|BE not obliged to"
        "|BE exempt from|no longer HAVE to",
    ),
    "perfect": ("HAVE", "HAVE not|HAVE not|HAVE never|HAVE not yet"),
}
THRESHOLDS = {
    ">": "over #|over #|over #|more than #|more than #|more than #|above #|above #|greater than #|in excess of #"
    "|exceeding #|higher than #|longer than #|larger than #",
    ">=": "at least #|at least #|at least #|at least #|# or more|# or more|no less than #|a minimum of #|@ or more ~"
    "|not less than #|no fewer than #|# or above|# or higher",
    "<": "under #|under #|under #|less than #|less than #|less than #|fewer than #|below #|below #|lower than #"
    "|shorter than #|smaller than #",
    "<=": "at most #|at most #|up to #|up to #|no more than #|no more than #|# or less|# or fewer|a maximum of #"
    "|@ or fewer ~|not more than #|not exceeding #|no longer than #|# or under|# or lower",
    "=": "#|#|#|#|#|#|exactly #|only #",
}
AGES = {
    ">": "over @|over @|older than @|over the age of @|over @ years old|aged over @|more than @ years old",
    ">=": "@ or older|@ or over|at least @|at least @ years old|aged @ or over|@ years or older|@ and over",
    "<": "under @|under @|younger than @|under the age of @|under @ years old|less than @ years old",
    "<=": "@ or younger|@ or under|at most @ years old|aged @ or under|no older than @|up to @ years old",
    "=": "@ years old|@ years old|@|@|aged @|@ years of age",
}
COPULAR = ("age", "state")  # the styles of measure that follow "is"
IMPLIED_VERBS = ("weigh", "last", "measure")  # "exceeds 4 kilos" can replace "weighs over 4 kilos"
_LABELED_SPAN = re.compile("\x01([^\x02]*)\x02([^\x03]*)\x03")


def attach_label(text: str, label: str) -> str:
    """Wrap `text` in control characters that carry its word `label` through string concatenation."""
    return f"\x01{label}\x02{text}\x03"


def strip_labels(text: str) -> str:
    return _LABELED_SPAN.sub(r"\2", text)


def split_labeled_spans(text: str, default_label: str) -> list[tuple[str, str]]:
    """Split `text` into (span, label) pairs. Unlabeled spans get `default_label`."""
    parts = _LABELED_SPAN.split(text)
    return [
        (span, parts[index - 1] if index % 3 else default_label)
        for index, span in enumerate(parts)
        if index % 3 != 1 and span
    ]


def capitalize_first(text: str) -> str:
    start = text.index("\x02") + 1 if text[0] == "\x01" else 0
    return text[:start] + text[start].upper() + text[start + 1 :]


def add_article(text: str) -> str:
    return f"{'an' if strip_labels(text)[0] in 'aeiou' else 'a'} {text}"


def conjugate_auxiliaries(text: str, number: int) -> str:
    """Replace each placeholder of `VERB_FORMS` with the form for the grammatical `number`."""
    return re.sub(r"\b(BE|WAS|DO|HAVE|NEED)\b", lambda match: VERB_FORMS[match[0]][number], text)


@dataclass(frozen=True)
class Claim:
    """A predicate with its sign, and the label that its words get."""

    predicate: Predicate
    sign: bool
    label: str

    @property
    def is_copular(self) -> bool:
        """Whether the predicate follows a copula."""
        measure = self.predicate.measure
        return self.predicate.style in ("noun", "adjective", "passive") or bool(measure and measure.style in COPULAR)

    @property
    def is_kind(self) -> bool:
        return self.sign and self.predicate.style == "noun"

    @property
    def is_attribute(self) -> bool:
        """Whether the predicate can be an attributive adjective."""
        return self.sign and self.predicate.style in ("adjective", "passive") and not self.predicate.rest


class PhraseRenderer:
    def __init__(self, rng: Random) -> None:
        self.rng = rng

    def sample_variant(self, options: str) -> str:
        return self.rng.choice(options.split("|"))

    def render_noun(self, claim: Claim, number: int) -> str:
        predicate = claim.predicate
        head = inflect_word(predicate.head, "NNS") if number == PLURAL else predicate.head
        return attach_label(" ".join([*(word for word, _ in predicate.rest), head]), claim.label)

    def render_complement(self, claim: Claim, number: int) -> str:
        """The complement of "is" or "is not"."""
        predicate = claim.predicate
        if predicate.style == "noun":
            is_bare = number == PLURAL or predicate.head == "staff"
            return self.render_noun(claim, number) if is_bare else add_article(self.render_noun(claim, number))
        if predicate.measure:
            word = predicate.measure.word * (predicate.measure.style == "state")
            return attach_label(f"{word} {self.render_amount(predicate)}".lstrip(), claim.label)
        return attach_label(f"{predicate.head} {self.render_arguments(predicate, number)}".strip(), claim.label)

    def render_amount(self, predicate: Predicate, template: str | None = None) -> str:
        """A number with its comparator and unit, such as "more than 4 kilos"."""
        measure, value = predicate.measure, predicate.number
        assert measure is not None
        digits = f"{value:,g}" if self.rng.random() < 0.5 else f"{value:g}"
        template = template or self.sample_variant(
            (AGES if measure.style == "age" else THRESHOLDS)[predicate.comparison]
        )
        unit = measure.unit if value == 1 or len(measure.unit) <= 2 else inflect_word(measure.unit, "NNS")
        if measure.style in ("price", "noun"):
            digits, unit = measure.unit + digits, ""
        elif measure.style != "age":
            digits = NUMBER_WORDS[int(value)] if value in range(1, 13) and self.rng.random() < 0.4 else digits
            is_within = measure.before == "after" and predicate.comparison == "<=" and self.rng.random() < 0.9
            template = "within #" if is_within else f"{measure.before} {template}"
            unit = f"{measure.modifier} {unit} {measure.after}"
        return " ".join(template.replace("#", "@ ~").replace("@", digits).replace("~", unit).split())

    def render_quantity(self, predicate: Predicate) -> str:
        """A noun measure with its amount, such as "a score above 7"."""
        assert predicate.measure is not None
        amount = self.render_amount(predicate)
        is_postmodifier = amount.startswith(("over", "under", "above", "below")) and self.rng.random() < 0.8
        preposition = "" if is_postmodifier or "exceeding" in amount else " of"
        return f"{add_article(predicate.measure.word)}{preposition} {amount}"

    def render_arguments(self, predicate: Predicate, number: int, determiner: str | None = None) -> str:
        """The words after the head. Articles and the number of an object vary from one mention to the next."""
        words, pluralize = [], False
        for index, (word, part_of_speech) in enumerate(predicate.rest):
            if part_of_speech == "determiner":
                pluralize = word == "a" and number == PLURAL and self.rng.random() < 0.25
                word = self.sample_variant("a|the|their|any|his|her|your") if self.rng.random() < 0.1 else word
                word = "an" if word == "a" and predicate.rest[index + 1][0][0] in "aeiou" else word
                word = determiner if determiner and not index else "" if pluralize else word
            elif part_of_speech == "noun" and pluralize:
                word, pluralize = inflect_word(word, "NNS"), False
            words.append(word)
        return " ".join(filter(None, words))

    def render_action(self, claim: Claim, tag: str | None, number: int, determiner: str | None = None) -> str:
        """The verb in the form `tag`, or bare, with all that follows it."""
        predicate, measure = claim.predicate, claim.predicate.measure
        if measure is None:
            verb, rest = predicate.head, self.render_arguments(predicate, number, determiner)
        elif measure.style == "noun":
            verb, rest = "have", self.render_quantity(predicate)
        else:
            verb, rest = measure.word, self.render_amount(predicate)
        return attach_label(f"{inflect_word(verb, tag) if tag else verb} {rest}".strip(), claim.label)

    def split_auxiliary(self, claim: Claim, number: int, noun_number: int | None = None) -> tuple[str, str]:
        """The auxiliary verbs and the remainder, as in ("does not", "own a dog") or ("is", "a cook")."""
        style = claim.predicate.style
        if claim.is_copular:
            complement = self.render_complement(claim, number if noun_number is None else noun_number)
            measure = claim.predicate.measure
            has_tense = style == "passive" or (measure and measure.style == "state") or self.rng.random() < 0.05
            copula = self.sample_variant("BE|BE|WAS|WAS|HAVE been") if has_tense else "BE"
            first, _, second = copula.partition(" ")
            return conjugate_auxiliaries(copula if claim.sign else f"{first} not {second}".strip(), number), complement
        if style in AUXILIARIES:
            auxiliary = conjugate_auxiliaries(self.sample_variant(AUXILIARIES[style][not claim.sign]), number)
            tag = "VBN" if style == "perfect" else "VBG" if auxiliary.endswith(" from") else None
            return auxiliary, self.render_action(claim, tag, number)
        auxiliary = "did" if style == "past" else conjugate_auxiliaries("DO", number)
        return auxiliary if claim.sign else f"{auxiliary} not", self.render_action(claim, None, number)

    def render_verb_phrase(self, claim: Claim, number: int, noun_number: int | None = None, adverb: str = "") -> str:
        rng, predicate = self.rng, claim.predicate
        if predicate.measure and rng.random() < 0.4 and (phrase := self._render_exceeding(claim, number)):
            return phrase
        if not claim.is_copular and predicate.style not in AUXILIARIES:
            tag = "VBD" if predicate.style == "past" else "VBZ" if number == SINGULAR else None
            if predicate.measure and predicate.measure.style == "price" and claim.sign and rng.random() < 0.3:
                return (
                    f"{conjugate_auxiliaries('BE', number)} {attach_label(self.render_amount(predicate), claim.label)}"
                )
            if claim.sign and rng.random() < (0.25 if predicate.measure else 0.05):  # tense is ignored
                perfect = f"{conjugate_auxiliaries('HAVE', number)} {self.render_action(claim, 'VBN', number)}"
                return rng.choice([perfect, self.render_action(claim, "VBD", number)])
            if claim.sign:
                return f"{adverb} {self.render_action(claim, tag, number)}".lstrip()
            if predicate.rest[:1] == (("a", "determiner"),) and rng.random() < 0.4:
                return self.render_action(claim, tag, number, "no")
            if rng.random() < 0.17:
                negation = "never" if predicate.style == "past" else self.sample_variant("never|no longer")
                return f"{negation} {self.render_action(claim, tag, number)}"
        if predicate.style == "perfect" and claim.sign and rng.random() < 0.15:
            return self.render_action(claim, "VBD", number)
        auxiliary, remainder = self.split_auxiliary(claim, number, noun_number)
        if adverb and " " not in auxiliary and claim.sign:
            auxiliary = f"{auxiliary} {adverb}"
        elif claim.is_copular and not claim.sign and rng.random() < 0.13:
            is_present = auxiliary.split()[0] in VERB_FORMS["BE"]
            auxiliary = auxiliary.replace("not", self.sample_variant("never|no longer" if is_present else "never"))
        return f"{auxiliary} {remainder}"

    def _render_exceeding(self, claim: Claim, number: int) -> str | None:
        """A threshold with the verb "exceed", as in "does not exceed $50", if it has that form."""
        predicate, measure = claim.predicate, claim.predicate.measure
        assert measure is not None
        has_implied_verb = measure.style == "price" or (measure.word in IMPLIED_VERBS and not measure.before)
        if not (claim.sign and predicate.comparison in (">", "<=") and (has_implied_verb or measure.style == "noun")):
            return None
        is_singular = number == SINGULAR or measure.style == "noun"
        amount = self.render_amount(predicate, "#")
        if predicate.comparison == ">":
            phrase = f"exceed{'s' * is_singular} {amount}"
        else:
            phrase = f"{'does' if is_singular else 'do'} not exceed {amount}"
        if measure.style == "noun":
            phrase = f"{conjugate_auxiliaries('HAVE', number)} {add_article(measure.word)} that {phrase}"
        return attach_label(phrase, claim.label)

    def join_phrases(self, parts: list[str], conjunction: str) -> str:
        if len(parts) > 2 and self.rng.random() < 0.6:
            return f"{', '.join(parts[:-1])}{self.sample_variant(',|')} {conjunction} {parts[-1]}"
        return f" {conjunction} ".join(parts)

    def render_verb_phrases(
        self,
        claims: list[Claim],
        number: int,
        conjunction: str = "and",
        noun_number: int | None = None,
        adverb: str = "",
    ) -> str:
        """Several claims about one subject, joined by `conjunction`."""
        rng, first = self.rng, claims[0]
        if len(claims) > 1 and all(claim.is_copular for claim in claims) and rng.random() < 0.75:
            claims, copula = sorted(claims, key=lambda claim: not claim.sign), conjugate_auxiliaries("BE", number)
            parts = [self.render_complement(claim, number if noun_number is None else noun_number) for claim in claims]
            if not claims[0].sign and conjunction == "and" and rng.random() < 0.5:
                return f"{copula} neither {' nor '.join(parts)}"
            parts = [part if claim.sign else f"not {part}" for claim, part in zip(claims, parts, strict=True)]
            if len(parts) == 2 and rng.random() < 0.25:
                pairs = "either @ or #" if conjunction == "or" else "both @ and #|@ but #|@ as well as #|@ and also #"
                return f"{copula} {self.sample_variant(pairs).replace('@', parts[0]).replace('#', parts[1])}"
            return f"{copula} {self.join_phrases(parts, conjunction)}"
        shares_modal = all(claim.sign and claim.predicate.style == first.predicate.style for claim in claims)
        if shares_modal and first.predicate.style in ("can", "must") and rng.random() < 0.6:
            parts = [
                self.render_verb_phrase(first, number),
                *(self.render_action(claim, None, number) for claim in claims[1:]),
            ]
            return self.join_phrases(parts, conjunction)
        # Modal verbs go last, as in "can swim and run" the modal verb would cover both.
        claims = sorted(claims, key=lambda claim: claim.predicate.style in ("can", "must"))
        if conjunction == "and" and len(claims) == 2 and claims[0].sign != claims[1].sign and rng.random() < 0.4:
            conjunction = "but"
        return self.join_phrases(
            [self.render_verb_phrase(claim, number, noun_number, adverb) for claim in claims], conjunction
        )

    def render_postmodifier(self, claim: Claim, number: int) -> str | None:
        """`claim` as a postmodifier, as in "cooks with a key" or "children under 12", if it has that form."""
        predicate, measure = claim.predicate, claim.predicate.measure
        if predicate.head == "have" and predicate.style == "verb":
            arguments = attach_label(self.render_arguments(predicate, number), claim.label)
            return f"{'with' if claim.sign else 'without'} {arguments}"
        if not claim.sign:
            return None
        if measure and measure.style == "noun":
            return f"with {attach_label(self.render_quantity(predicate), claim.label)}"
        if measure and measure.style == "state":
            return self.render_complement(claim, number)
        if measure and not measure.before and (measure.style != "verb" or measure.word in ("have", "weigh", "last")):
            amount = self.render_amount(predicate)
            preposition = (
                "with "
                if measure.word == "have"
                else ""
                if amount.startswith(("o", "u", "ab", "be", "ag", "exce", "not ex"))
                else "of "
            )
            return preposition + attach_label(amount, claim.label)
        if predicate.style in ("adjective", "passive") and predicate.rest:
            return self.render_complement(claim, number)
        return self.render_action(claim, "VBG", number) if predicate.style in ("verb", "number") else None
