"""Rendering facts, rules and questions as sentences, with the templates of `wordings`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from . import wordings
from .logic import Entity
from .phrases import FIRST, PLURAL, SINGULAR, Claim, PhraseRenderer, add_article, attach_label, conjugate_auxiliaries

# The variable of a universal rule: its first mention, and the anaphor for later mentions.
VARIABLE_MENTIONS = [
    *[("someone", "they")] * 5,
    *[("something", "it")] * 4,
    *[("you", "you")] * 3,
    *[("a person", anaphor) for anaphor in ("they", "that person", "he or she", "the person")],
    *[
        ("somebody", "they"),
        ("anyone", "they"),
        ("anything", "it"),
        ("a thing", "it"),
        ("an item", "it"),
        ("people", "they"),
    ],
]
GENERIC_NOUNS = [("person", "people")] * 3 + [("thing", "things")] * 3 + [("individual", "individuals")]
GENERIC_NOUNS += [("item", "items"), ("item", "items"), ("item", "goods")]
PLURAL_SUBJECTS = ("they", "you", "people")


@dataclass(frozen=True)
class Statement:
    """A claim and its subject, which is None for a rule's variable. `subject_label` labels the subject's words."""

    subject: Entity | None
    subject_label: str
    claim: Claim


class Slots(dict[str, str]):
    """A lazy mapping for `str.format_map`: only the slots that occur in the template are rendered."""

    def __init__(self, factories: dict[str, Callable[[], str]]) -> None:
        self.factories = factories

    def __missing__(self, name: str) -> str:
        return self.factories[name]()


class SentenceRenderer(PhraseRenderer):
    def __init__(self, rng: Random, held_out_rate: float, allow_infinitives: bool = True) -> None:
        """`allow_infinitives` must be false where "to vote" could mean either of two predicates."""
        super().__init__(rng)
        self.held_out_rate, self.allow_infinitives = held_out_rate, allow_infinitives

    def sample_template(self, templates: list[str]) -> str:
        is_held_out = self.rng.random() < self.held_out_rate
        return self.rng.choice(
            [template for template in templates if template.startswith("*") == is_held_out] or templates
        ).lstrip("*")

    def sample_adverb(self) -> str:
        return self.sample_variant(wordings.ADVERBS) if self.rng.random() < 0.12 else ""

    def sample_ending(self) -> str:
        return self.sample_variant(" too|, too| as well| now") if self.rng.random() < 0.03 else ""

    def render_noun_phrase(self, conditions: list[Claim], options: list[Claim], number: int) -> str:
        """All of a rule's conditions around one noun, as in "new cooks who have a key"."""
        rng, remaining = self.rng, list(conditions)
        if kind := next((claim for claim in remaining if claim.is_kind), None):
            remaining.remove(kind)
            noun = self.render_noun(kind, number)
        elif options and all(claim.is_kind for claim in options):
            conjunction = self.sample_variant("and|and|or") if number == PLURAL else "or"
            noun, options = self.join_phrases([self.render_noun(claim, number) for claim in options], conjunction), []
        else:
            noun = rng.choice(GENERIC_NOUNS)[number]
        attributes = [claim for claim in remaining if claim.is_attribute and rng.random() < 0.8]
        premodifier = self.sample_variant(", |, | and | ").join(
            self.render_complement(claim, number) for claim in attributes
        )
        remaining = [claim for claim in remaining if claim not in attributes]
        if options and not premodifier and all(claim.is_attribute for claim in options) and rng.random() < 0.5:
            premodifier = self.join_phrases([self.render_complement(claim, number) for claim in options], "or")
            options = []
        postmodifier = self.render_postmodifier(remaining[0], number) if remaining and rng.random() < 0.55 else None
        clause = self.render_conditions(remaining[1:] if postmodifier else remaining, options, number)
        relative_pronoun = self.sample_variant("that|that|which" if "thing" in noun else "who|who|who|that|that|which")
        return " ".join(filter(None, [premodifier, noun, postmodifier, clause and f"{relative_pronoun} {clause}"]))

    def render_conditions(
        self, conditions: list[Claim], options: list[Claim], number: int, noun_number: int | None = None
    ) -> str:
        parts = [self.render_verb_phrases(conditions, number, "and", noun_number)] if conditions else []
        if options:
            disjunction = self.render_verb_phrases(options, number, "or", noun_number)
            parts.append(f"either {disjunction}" if parts and "either" not in disjunction else disjunction)
        return " and ".join(parts)

    def render_conclusions(self, claims: list[Claim], number: int, noun_number: int | None = None) -> str:
        claim, random_value = claims[0], self.rng.random()
        if len(claims) == 1 and claim.sign and claim.is_copular and random_value < 0.15:
            verb = self.sample_variant(
                "must be|will be|will also be|BE considered|must also be|shall be|BE treated as|COUNT as"
            )
            verb = conjugate_auxiliaries(verb, number).replace("COUNT", "counts" if number == SINGULAR else "count")
            return f"{verb} {self.render_complement(claim, number if noun_number is None else noun_number)}"
        if len(claims) == 1 and claim.predicate.style == "verb" and random_value < 0.1:
            return f"{'will' if claim.sign else 'will not'} {self.render_action(claim, None, number)}"
        return self.render_verb_phrases(claims, number, "and", noun_number, self.sample_adverb()) + self.sample_ending()

    def render_non_finite(self, claim: Claim, tag: str | None) -> str:
        """A non-finite verb phrase, such as "being red" or, without a `tag`, "own a dog"."""
        copula = "being" if tag else "be"
        text = (
            f"{copula} {self.render_complement(claim, SINGULAR)}"
            if claim.is_copular
            else self.render_action(claim, tag, SINGULAR)
        )
        return text if claim.sign else f"not {text}"

    # Facts and questions

    def render_name(self, statement: Statement) -> tuple[str, int]:
        assert statement.subject is not None
        number = FIRST if statement.subject.name == "I" else PLURAL if statement.subject.pronoun == "they" else SINGULAR
        return attach_label(statement.subject.name, statement.subject_label), number

    def render_facts(self, facts: list[Statement]) -> str:
        """One sentence for `facts`, which have one subject or one predicate, or else are two."""
        rng, (name, number), claims = self.rng, self.render_name(facts[0]), [statement.claim for statement in facts]
        if len({statement.subject for statement in facts}) > 1:
            if len({(claim.predicate, claim.sign) for claim in claims}) > 1:
                return self.sample_variant(" and |, and |, but |; |, while | because ").join(
                    self.render_facts([statement]) for statement in facts
                )
            claim = min(claims, key=lambda claim: "other" in claim.label)
            names = self.join_phrases([self.render_name(statement)[0] for statement in facts], "and")
            adverb = self.sample_variant("||both" if len(facts) == 2 else "")
            return f"{names} {self.render_verb_phrase(claim, PLURAL, adverb=adverb)}"
        copula = conjugate_auxiliaries("BE", number)
        if len(claims) == 1:
            if claims[0].is_attribute and rng.random() < 0.05:
                return f"{name} {copula} {add_article(self.render_noun_phrase(claims, [], SINGULAR))}"
            phrase = self.render_verb_phrase(claims[0], number, adverb=self.sample_adverb())
            return f"{name} {phrase}{self.sample_ending()}"
        random_value = rng.random()
        if any(claim.is_kind for claim in claims) and random_value < 0.45:
            return f"{name} {copula} {add_article(self.render_noun_phrase(claims, [], SINGULAR))}"
        first_phrase = self.render_verb_phrase(claims[0], number)
        other_phrases = self.render_verb_phrases(claims[1:], number)
        if random_value > 0.9 and number == SINGULAR:
            apposition = (
                self.render_complement(claims[0], number)
                if claims[0].is_kind
                else f"{self.sample_variant('who|which')} {first_phrase}"
            )
            return f"{name}, {apposition}, {other_phrases}"
        if random_value > 0.78 and facts[0].subject:
            conjunction = self.sample_variant(" and|, and|, but|;")
            return f"{name} {first_phrase}{conjunction} {facts[0].subject.pronoun} {other_phrases}"
        return f"{name} {self.render_verb_phrases(claims, number)}"

    def render_question(self, statement: Statement) -> str:
        (name, number), claim, random_value = self.render_name(statement), statement.claim, self.rng.random()
        if random_value < 0.5 and claim.sign:
            auxiliary, remainder = self.split_auxiliary(claim, number)
            if claim.predicate.style == "must" and auxiliary.endswith(" to") and auxiliary.count(" ") == 1:
                auxiliary = f"{conjugate_auxiliaries('DO', number)} {self.sample_variant('have|need')} to"
            if claim.is_copular and self.rng.random() < 0.05:
                auxiliary = self.sample_variant("must be|will be")
            elif claim.predicate.style == "verb" and self.rng.random() < 0.08:
                auxiliary = self.sample_variant("will|did")
            first_auxiliary, _, other_auxiliaries = auxiliary.partition(" ")
            return " ".join(filter(None, [first_auxiliary, name, other_auxiliaries, remainder])) + self.sample_variant(
                "?" + "|?" * 15 + "|"
            )
        if random_value < 0.3 and claim.predicate.style == "can":
            auxiliary = self.sample_variant("prohibited from|prohibited from|barred from|banned from|forbidden from")
            action = self.render_action(claim, "VBG", number)
            return f"{conjugate_auxiliaries('BE', number)} {name} {auxiliary} {action}?"
        text = f"{name} {self.render_verb_phrase(claim, number)}"
        if random_value > 0.9:
            return self.sample_template(wordings.QUESTIONS).format(statement=text)
        return text + self.sample_variant(".|.|.|.|.|")

    # Rules

    def render_rule(self, conditions: list[Statement], options: list[Statement], conclusions: list[Statement]) -> str:
        rng, slots = self.rng, self.build_rule_slots(conditions, options, conclusions)
        premises, is_negative = [*conditions, *options], len(conclusions) == 1 and not conclusions[0].claim.sign
        is_universal = all(statement.subject is None for statement in (*premises, *conclusions))
        random_value = rng.random()
        is_existential = any(statement.subject is None for statement in premises) and conclusions[0].subject is not None
        if is_existential:  # "unless someone is late" would mean that nobody is
            templates = wordings.IF_FIRST
        elif not premises:
            templates = wordings.FOR_NONE if is_negative else wordings.FOR_ALL
        elif (
            is_universal
            and is_negative
            and not conditions
            and not any(statement.claim.sign for statement in options)
            and random_value < 0.7
        ):
            # "Not A or not B implies not C" means that C needs both.
            templates, slots = wordings.ONLY, self.build_rule_slots(options, [], conclusions)
        elif is_universal and is_negative and _is_kind_and_negation(conditions) and not options and random_value < 0.7:
            templates, slots = wordings.ONLY_FOR_A_KIND, self.build_rule_slots(conditions[1:], [], conclusions)
            slots.factories["kind"] = lambda: add_article(self.render_noun(conditions[0].claim, SINGULAR))
            slots.factories["kind2"] = lambda: self.render_noun(conditions[0].claim, PLURAL)
        elif not options and not conditions[-1].claim.sign and random_value < 0.6 and len(conditions) == 1:
            templates = wordings.UNLESS
            if is_negative and random_value < 0.5:
                templates = wordings.ONLY if is_universal and random_value < 0.33 else wordings.ONLY_IF
        elif not is_universal or random_value > (
            0.75 if any(statement.claim.is_kind for statement in premises) else 0.5
        ):
            templates = wordings.IF_FIRST if rng.random() < 0.62 else wordings.THEN_FIRST
        elif is_negative and rng.random() < 0.35:
            templates = wordings.WITH_NO
        elif len(premises) == len(conclusions) == 1 and premises[0].claim.is_copular and rng.random() < 0.04:
            templates = wordings.WITH_GERUND if conclusions[0].claim.is_copular else wordings.WITH_NOUN
        else:
            has_noun = any(statement.claim.is_kind for statement in premises)
            templates = wordings.WITH_PRONOUN if rng.random() < (0.08 if has_noun else 0.4) else wordings.WITH_NOUN
        has_modal_premise = any(statement.claim.predicate.style in ("can", "must") for statement in premises)
        if has_modal_premise or _is_obligation(conclusions) or not self.allow_infinitives:  # they lose the modal verb
            templates = [template for template in templates if "not_be_" not in template]
        return self.sample_template(templates).format_map(slots)

    def build_rule_slots(
        self, conditions: list[Statement], options: list[Statement], conclusions: list[Statement]
    ) -> Slots:
        condition_claims, option_claims, conclusion_claims = (
            [statement.claim for statement in part] for part in (conditions, options, conclusions)
        )
        negated_conditions, negated_conclusions = (
            [replace(claim, sign=not claim.sign) for claim in part] for part in (condition_claims, conclusion_claims)
        )
        clauses = _ClauseRenderer(self, conditions, options, conclusions)
        return Slots(
            {
                "if": clauses.render_conditions,
                "then": clauses.render_conclusions,
                "not_if": lambda: clauses.render_conditions(negated=True),
                "not_then": lambda: clauses.render_conclusions(negated=True),
                "who": lambda: self.render_noun_phrase(condition_claims, option_claims, SINGULAR),
                "who2": lambda: self.render_noun_phrase(condition_claims, option_claims, PLURAL),
                "a_who": lambda: add_article(self.render_noun_phrase(condition_claims, option_claims, SINGULAR)),
                "not_who2": lambda: self.render_noun_phrase(negated_conditions, [], PLURAL),
                "a_not_who": lambda: add_article(self.render_noun_phrase(negated_conditions, [], SINGULAR)),
                "ifs": lambda: self.render_conditions(condition_claims, option_claims, SINGULAR),
                "ifs2": lambda: self.render_conditions(condition_claims, option_claims, PLURAL),
                "not_ifs2": lambda: self.render_conditions(negated_conditions, [], PLURAL),
                "thens": lambda: self.render_conclusions(conclusion_claims, SINGULAR),
                "thens2": lambda: self.render_conclusions(conclusion_claims, PLURAL),
                "not_thens": lambda: self.render_verb_phrases(negated_conclusions, SINGULAR),
                "not_thens2": lambda: self.render_verb_phrases(negated_conclusions, PLURAL),
                "being_if": lambda: self.render_non_finite([*condition_claims, *option_claims][0], "VBG"),
                "being_then": lambda: self.render_non_finite(conclusion_claims[0], "VBG"),
                "be_if": lambda: self.render_non_finite([*condition_claims, *option_claims][0], None),
                "be_then": lambda: self.render_non_finite(conclusion_claims[0], None),
                "not_be_ifs": lambda: " and ".join(self.render_non_finite(claim, None) for claim in negated_conditions),
                "not_be_then": lambda: self.render_non_finite(negated_conclusions[0], None),
                "not_ifs": lambda: self.render_conditions(negated_conditions, [], SINGULAR),
                "hedged": lambda: self.render_verb_phrase(
                    replace(conclusion_claims[0], sign=True), SINGULAR, None, self.sample_hedge()
                ),
                "hedged2": lambda: self.render_verb_phrase(
                    replace(conclusion_claims[0], sign=True), PLURAL, None, self.sample_hedge()
                ),
            }
        )

    def sample_hedge(self) -> str:
        return self.sample_variant(wordings.HEDGES)

    def apply_contractions(self, text: str) -> str:
        apostrophe = self.sample_variant("'|'|'|\u2019")
        if self.rng.random() < 0.03:  # a missing apostrophe
            return re.sub(r"\b(is|does|do) not\b", r"\1nt", re.sub(r"\bcan ?not\b", "cant", text))
        text = re.sub(r"\b(is|are|was|were|does|do|did|has|have|need|must) not\b", rf"\1n{apostrophe}t", text)
        text = re.sub(r"\bcan ?not\b", f"can{apostrophe}t", text).replace("will not", f"won{apostrophe}t")
        if self.rng.random() < 0.3:
            text = re.sub(r"\b(they|you) are\b", rf"\1{apostrophe}re", text).replace(" it is ", f" it{apostrophe}s ")
        return text

    def emphasize_operators(self, text: str) -> str:
        """Write the operator words of `text` in upper case or title case."""
        change_case = self.rng.choice([str.upper, str.upper, str.upper, str.capitalize])
        return re.sub(rf"\b({wordings.EMPHASIZED_WORDS})\b", lambda match: change_case(match[0]), text)


def _is_obligation(conclusions: list[Statement]) -> bool:
    return conclusions[0].claim.predicate.style == "must"


def _is_kind_and_negation(conditions: list[Statement]) -> bool:
    return len(conditions) == 2 and conditions[0].claim.is_kind and not conditions[1].claim.sign


class _ClauseRenderer:
    """The antecedent and the consequent of a conditional. The clause that is rendered first introduces the subject."""

    def __init__(
        self,
        renderer: SentenceRenderer,
        conditions: list[Statement],
        options: list[Statement],
        conclusions: list[Statement],
    ) -> None:
        self.renderer = renderer
        self.conditions = list(conditions)
        self.options = options
        self.conclusions = conclusions
        rng, self.mentioned = renderer.rng, list[Entity | None]()
        self.first_mention, self.anaphor = rng.choice(VARIABLE_MENTIONS)
        self.number = PLURAL if self.first_mention in PLURAL_SUBJECTS else SINGULAR
        self.noun_number = PLURAL if self.first_mention == "people" else SINGULAR
        kind = next(
            (statement for statement in conditions if statement.claim.is_kind and statement.subject is None), None
        )
        if kind and len(conditions) + len(options) > 1 and rng.random() < 0.8:  # "If a cook has a key, they ..."
            self.conditions.remove(kind)
            self.number = self.noun_number = PLURAL if rng.random() < 0.35 else SINGULAR
            self.first_mention, self.anaphor = renderer.render_noun(kind.claim, self.number), "they"
            if self.number == SINGULAR:
                repeated_noun = renderer.render_noun(replace(kind.claim, label="read"), SINGULAR)
                self.first_mention = add_article(self.first_mention)
                self.anaphor = rng.choice(["they", "they", "it", "it", f"the {repeated_noun}", f"that {repeated_noun}"])

    def render_subject(self, statement: Statement) -> tuple[str, int, int]:
        """The subject's text, and the grammatical numbers of its verbs and of its predicate nouns."""
        is_mentioned, is_only_subject = statement.subject in self.mentioned, set(self.mentioned) == {statement.subject}
        self.mentioned.append(statement.subject)
        if statement.subject is None:
            anaphor_number = PLURAL if self.anaphor in PLURAL_SUBJECTS else SINGULAR
            return (
                (self.anaphor, anaphor_number, self.noun_number)
                if is_mentioned
                else (self.first_mention, self.number, self.noun_number)
            )
        name, number = self.renderer.render_name(statement)
        if is_only_subject and self.renderer.rng.random() < 0.4:
            name = attach_label(statement.subject.pronoun, statement.subject_label)
        return name, number, SINGULAR

    def render_conditions(self, negated: bool = False) -> str:
        renderer, premises = self.renderer, [*self.conditions, *self.options]
        is_one_subject = len({statement.subject for statement in premises}) == 1
        if is_one_subject and ((self.conditions and self.options) or renderer.rng.random() < 0.7):
            subject, number, noun_number = self.render_subject(premises[0])
            conditions = [
                replace(statement.claim, sign=statement.claim.sign != negated) for statement in self.conditions
            ]
            options = [statement.claim for statement in self.options]
            return f"{subject} {renderer.render_conditions(conditions, options, number, noun_number)}"
        parts = []
        for statement in premises:
            subject, number, noun_number = self.render_subject(statement)
            claim = replace(statement.claim, sign=statement.claim.sign != negated)
            parts.append(f"{subject} {renderer.render_verb_phrase(claim, number, noun_number)}")
        return (" or " if self.options else " and ").join(parts)

    def render_conclusions(self, negated: bool = False) -> str:
        subject, number, noun_number = self.render_subject(self.conclusions[0])
        claims = [replace(statement.claim, sign=statement.claim.sign != negated) for statement in self.conclusions]
        return f"{subject} {self.renderer.render_conclusions(claims, number, noun_number)}"
