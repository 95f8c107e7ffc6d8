"""Rows of everyday rules: a world, a question about it, its answer from the solver, and a label for every word."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, product
from random import Random

from relit_hf.pretrained.word_roles import ASK, FACT, IF, LIMIT, NAME, OPEN, READ, THEN, UNREAD
from relit_hf.rows import Row
from relit_hf.text.english import LEMMAS, parse_number
from relit_hf.text.sentences import split_sentences
from relit_hf.text.words import split_words

from . import wordings
from .lexicon import Lexicon, inflect_word
from .logic import COMPARISONS, Closure, Entity, Literal, Rule, World
from .passages import PassageRenderer
from .phrases import Claim, attach_label, capitalize_first, split_labeled_spans, strip_labels
from .policies import ExceptionSampler, ListSampler, ModalSampler, has_ambiguous_modality
from .sentences import Statement
from .worlds import WorldSampler

MAX_PROOF_DEPTH = 4
MAX_SENTENCE_WORDS, MAX_POLICY_SENTENCE_WORDS = 32, 48  # the second applies to rows with a list or an exception
NUMBER_LABEL_SEPARATOR = "/"  # separates a phrase's label from the label of the number in it
SAMPLER_WEIGHTS = {WorldSampler: 72, ListSampler: 9, ExceptionSampler: 11, ModalSampler: 8}
# Every word label, so that training need not collect them from the rows.
WORD_LABELS = sorted(
    [
        READ,
        UNREAD,
        OPEN,
        *map(" ".join, product([NAME], ["asked", "other"])),
        *map(" ".join, product([FACT], "+-", ["asked", "other"])),
        *map(" ".join, product([IF, THEN], ["met", "unmet"], "+-", ["asked", "other"])),
        *map(" ".join, product([ASK], ["True", "False", "Unknown", "Unsure"], "+-", ["asked"])),
        *map(" ".join, product([LIMIT], COMPARISONS, ["below", "equal", "above", "none"])),
    ]
)


def generate_rows(lexicon: Lexicon, prose: Sequence[str], seed: int, held_out_rate: float = 0) -> Iterator[Row]:
    """Yield rows indefinitely. `prose` has distractor sentences; `held_out_rate` is the rate of held-out templates."""
    rng, row_numbers = Random(seed), count(1)
    while True:
        sampler = rng.choices(list(SAMPLER_WEIGHTS), list(SAMPLER_WEIGHTS.values()))[0](lexicon, rng)
        renderer = PassageRenderer(rng, held_out_rate, allow_infinitives=not isinstance(sampler, ModalSampler))
        writer = _RowWriter(sampler, sampler.sample_world(), renderer, prose)
        if row := writer.build_row():
            yield replace(row, number=next(row_numbers))


class _RowWriter:
    """Renders a world as a row. Like the link block, its labels apply universal rules to the query entity only."""

    def __init__(self, sampler: WorldSampler, world: World, renderer: PassageRenderer, prose: Sequence[str]) -> None:
        self.sampler, self.world, self.renderer, self.prose, self.rng = sampler, world, renderer, prose, sampler.rng
        first_entity_rate = 0.85 if isinstance(sampler, ModalSampler) else 0.6
        self.query_entity = (
            world.entities[0] if self.rng.random() < first_entity_rate else self.rng.choice(world.entities)
        )
        kinds = [
            predicate
            for predicate in sampler.predicates
            if predicate.style == "noun" and not predicate.rest and predicate.head != "staff"
        ]
        if kinds and self.rng.random() < 0.06:  # "Are cooks insured?" is about any cook
            kind = self.rng.choice(kinds)
            if all(entity.kind != kind for entity in world.entities):
                self.query_entity = Entity(inflect_word(kind.head, "NNS"), "they", kind)
                world.entities = [*world.entities, self.query_entity]
        self.closure = Closure(world, [self.query_entity])
        self.derivable = {conclusion for rule in world.rules if rule.is_universal for conclusion in rule.conclusions}

    def build_row(self) -> Row | None:
        """Return None if a proof exceeds `MAX_PROOF_DEPTH`, or the text does not align with its labels."""
        rng, world = self.rng, self.world
        if not world.rules or max(self.closure.depths.values(), default=0) > MAX_PROOF_DEPTH:
            return None
        if has_ambiguous_modality(self.closure, self.query_entity, self.sampler.predicates):
            return None
        question = self._sample_question()
        answer = self.closure.get_verdict(question)
        if self.sampler.ground_rule_rate and Closure(world, world.entities).get_verdict(question) != answer:
            return None
        # A passage is a sentence, followed by any sentences that refer to it with a pronoun.
        passages = [[self._render_rule(rule)] for rule in world.rules if rule not in world.special_rules]
        passages += [[self._render_distractor()] for _ in range(rng.choice([0] * 6 + [1, 1, 2]))]
        if passages and rng.random() < 0.04:
            rng.choice(passages).append(self._render_dangling_pronoun())
        passages += self._render_facts()
        rng.shuffle(passages)
        if passages and rng.random() < 0.25:
            passages.insert(rng.choice([0, 0, 0, rng.randrange(len(passages))]), [self._render_heading()])
        # In a conflict, an opening such as "However," would mark a rule as overriding.
        allow_opening = not self.closure.has_conflict
        passages = [[self._finalize_sentence(text, allow_opening) for text in passage] for passage in passages]
        if world.special_rules:
            passages.insert(rng.choice([0, rng.randint(0, len(passages))]), self._render_special_rules())
        texts = [text + "." for passage in passages for text in passage]
        if rng.random() < 0.04:
            texts.append(attach_label(self._sample_prose(), UNREAD) + rng.choice(".?"))
            answer = "Unknown"
        else:
            label = f"{ASK} {self.closure.get_verdict(question._replace(sign=True))}"
            text = self._vary_spelling(self.renderer.render_question(self._label_literal(question, label)))
            texts.append(text if rng.random() < 0.02 else capitalize_first(text))
        return _align_row(texts, answer, MAX_POLICY_SENTENCE_WORDS if world.special_rules else MAX_SENTENCE_WORDS)

    def _sample_question(self) -> Literal:
        rng, closure = self.rng, self.closure
        candidates = [Literal(self.query_entity, predicate, True) for predicate in self.sampler.predicates]
        decided = [literal for literal in candidates if closure.get_verdict(literal) != "Unknown"]
        concluded = [conclusion.predicate for rule in self.world.rules for conclusion in rule.conclusions]
        if self.world.focus_predicates and rng.random() < 0.75:
            question = Literal(self.query_entity, rng.choice(self.world.focus_predicates), True)
        elif decided and rng.random() < 0.62:
            depths = [
                max(closure.depths.get(literal, 0), closure.depths.get(literal.negate(), 0)) for literal in decided
            ]
            question = rng.choices(decided, [1 + 2 * depth for depth in depths])[0]
        else:
            undecided = [literal for literal in candidates if literal not in decided] or candidates
            question = rng.choices(undecided, [1 + 2 * (literal.predicate in concluded) for literal in undecided])[0]
        return question._replace(sign=rng.random() < 0.65 or question.predicate.measure is not None)

    def _label_literal(self, literal: Literal, label: str) -> Statement:
        """Label the predicate's words with `label`, the sign, and whether the subject is the query entity."""
        subject_role = "other" if literal.subject not in (None, self.query_entity) else "asked"
        label = label if label == OPEN else f"{label} {'+' if literal.sign else '-'} {subject_role}"
        if (predicate := literal.predicate).measure and not label.startswith((FACT, UNREAD)):
            # From "met" alone the block never learns to compare, as "over" and "under" cancel each other out.
            measurement = self.closure.measurements.get((literal.subject or self.query_entity, predicate.measure))
            relation = "none"
            if measurement is not None:
                index = (measurement.number >= predicate.number) + (measurement.number > predicate.number)
                relation = ("below", "equal", "above")[index]
            label += f"{NUMBER_LABEL_SEPARATOR}{LIMIT} {predicate.comparison} {relation}"
        return Statement(literal.subject, f"{NAME} {subject_role}", Claim(literal.predicate, literal.sign, label))

    def _render_facts(self) -> list[list[str]]:
        rng, remaining, passages = self.rng, [self._label_literal(fact, FACT) for fact in self.world.facts], []
        grouping_rate, pronoun_rate = rng.choice([0, 0, 0.3, 0.7]), rng.choice([0, 0, 0, 0.5])
        while remaining:
            group, random_value = [remaining.pop(0)], rng.random()
            subject, claim = group[0].subject, group[0].claim
            if random_value < grouping_rate * (
                0.15 if self.sampler.ground_rule_rate and subject != self.query_entity else 1
            ):
                same_claim_facts = [
                    fact
                    for fact in remaining
                    if (fact.claim.predicate, fact.claim.sign) == (claim.predicate, claim.sign)
                ]
                same_subject_facts = [fact for fact in remaining if fact.subject == subject][: rng.choice([1, 1, 2])]
                group += (
                    same_claim_facts
                    if same_claim_facts and rng.random() < 0.5
                    else same_subject_facts or remaining[:1] * (rng.random() < 0.3)
                )
            remaining = [fact for fact in remaining if fact not in group]
            rng.shuffle(group)
            passages.append([self.renderer.render_facts(group)])
            has_single_subject = (
                subject is not None and {fact.subject for fact in group} == {subject} and subject.name != "I"
            )
            subject_pronoun_rate = pronoun_rate * (
                0.15 if self.sampler.ground_rule_rate and subject != self.query_entity else 1
            )
            for next_fact in [
                fact
                for fact in remaining
                if fact.subject == subject and has_single_subject and rng.random() < subject_pronoun_rate
            ]:
                remaining.remove(next_fact)
                passages[-1].append(self.renderer.render_facts([_pronominalize_subject(next_fact)]))
        return passages

    def _render_dangling_pronoun(self) -> str:
        """A fact whose subject is a pronoun without an antecedent, labeled as unread."""
        facts = [
            self._label_literal(fact, UNREAD) for fact in self.world.facts if fact.subject and fact.subject.name != "I"
        ]
        text = (
            self.renderer.render_facts([_pronominalize_subject(self.rng.choice(facts))])
            if facts
            else self._sample_prose()
        )
        return attach_label(strip_labels(text), UNREAD)

    def _label_rule(self, rule: Rule) -> tuple[list[Statement], list[Statement], list[Statement]]:
        entities = [self.query_entity] if rule.is_universal else self.world.entities
        premises = [*rule.conditions, *rule.options]
        fires = any(self.closure.is_rule_satisfied(rule, entity) for entity in entities)
        # A conjunction over an existential variable can be checked only for the query entity.
        is_existential_conjunction = (
            not rule.is_universal and sum(literal.subject is None for literal in rule.conditions) > 1
        )

        def label_condition(literal: Literal) -> Statement:
            is_met = any(self.closure.is_proven(literal.bind_subject(entity)) for entity in entities)
            is_tracked = literal.subject == self.query_entity or (literal.subject is None and rule.is_universal)
            is_derivable = not is_met and not is_tracked and literal._replace(subject=None) in self.derivable
            if is_derivable or (
                is_existential_conjunction and not self.closure.is_rule_satisfied(rule, self.query_entity)
            ):
                return self._label_literal(literal, OPEN)
            return self._label_literal(literal, f"{IF} {'met' if is_met else 'unmet'}")

        statements = [label_condition(literal) for literal in premises]
        conclusions = []
        for literal in rule.conclusions:
            is_concluded = fires and literal.bind_subject(self.query_entity) not in self.closure.defeated
            conclusions.append(self._label_literal(literal, f"{THEN} {'met' if is_concluded else 'unmet'}"))
        return statements[: len(rule.conditions)], statements[len(rule.conditions) :], conclusions

    def _render_rule(self, rule: Rule) -> str:
        return self.renderer.render_rule(*self._label_rule(rule))

    def _render_special_rules(self) -> list[str]:
        """The sentences of a list, of a rule with an exception, or of a rule and the one that overrides it."""
        rule, *overriding_rules = self.world.special_rules
        if overriding_rules:
            opening = self.renderer.sample_template(wordings.OVERRIDE_OPENINGS)
            texts = self._render_rule(rule), f"{opening} {_lowercase_first(self._render_rule(overriding_rules[0]))}"
            return [self._finalize_sentence(text, allow_opening=False) for text in texts]
        text = self._render_exception(rule, rule.exception) if rule.exception else self._render_list(rule)
        # Text normalization repeats a joined sentence, so that the number of sentences does not change.
        return [self._finalize_sentence(text, allow_opening=False)] * self.rng.choice([1, 1, 1, 2, 3, 4])

    def _render_list(self, rule: Rule) -> str:
        conditions, options, conclusions = self._label_rule(rule)
        assert rule.list_type is not None
        if rule.list_type == "modal":
            return self.renderer.render_modal_list(conditions, conclusions)
        if rule.list_type == "all":  # the lead-in takes a leading noun condition, and the others are the items
            scope_size = int(conditions[0].claim.is_kind and len(conditions) > 2)
            conditions, options = conditions[:scope_size], conditions[scope_size:]
        return self.renderer.render_condition_list(rule.list_type, conditions, options, conclusions[0])

    def _render_exception(self, rule: Rule, exception: Literal) -> str:
        """The labels are those of the expansion that applies, so a true exception flips the conclusion's sign."""
        default_rule, exceptional_rule = rule.expand_exception()
        is_exceptional = self.closure.is_rule_satisfied(exceptional_rule, self.query_entity)
        (*conditions, _), _, (conclusion,) = self._label_rule(exceptional_rule if is_exceptional else default_rule)
        holds = self.closure.is_proven(exception.bind_subject(self.query_entity))
        statement = self._label_rule(exceptional_rule if holds else default_rule)[0][-1]
        return self.renderer.render_exception(
            conditions, _replace_sign(statement, exception.sign), _replace_sign(conclusion, rule.conclusions[0].sign)
        )

    def _build_word_slots(self) -> dict[str, Callable[[], str]]:
        sample_word = self.sampler.sample_word
        nouns = [predicate.head for predicate in self.sampler.predicates if predicate.style == "noun"]

        def sample_noun() -> str:
            return self.rng.choice(nouns) if nouns and self.rng.random() < 0.3 else sample_word("noun")

        return {
            "noun": sample_noun,
            "Noun": lambda: sample_noun().capitalize(),
            "nouns": lambda: inflect_word(sample_noun(), "NNS"),
            "adjective": lambda: sample_word("adjective"),
            "verb": lambda: sample_word("verb"),
            "verbs": lambda: inflect_word(sample_word("verb"), "VBZ"),
            "verbing": lambda: inflect_word(sample_word("verb"), "VBG"),
            "number": lambda: str(self.rng.randint(1, 12)),
            "name": lambda: self.rng.choice(self.world.entities).name,
        }

    def _render_heading(self) -> str:
        slots = self.renderer.build_rule_slots([], [], [])
        slots.factories = self._build_word_slots()
        return self.renderer.sample_template(wordings.HEADINGS).format_map(slots)

    def _sample_prose(self) -> str:
        """A sentence of `prose` with random word substitutions, so that its topic is not a spurious feature."""
        words = self.rng.choice(self.prose).split()
        substitutes = [predicate.head for predicate in self.sampler.predicates if predicate.head] + [
            entity.name for entity in self.world.entities
        ]
        substitutes += [
            self.sampler.sample_word(part_of_speech) for part_of_speech in ("noun", "noun", "noun", "adjective", "verb")
        ]
        if self.rng.random() < 0.4:
            words = words[: self.rng.randint(3, len(words))] + self.rng.choice(self.prose).split()[-4:]
        return " ".join(
            self.rng.choice(substitutes) if len(word) > 4 and self.rng.random() < 0.3 else word for word in words
        )

    def _render_distractor(self) -> str:
        """A distractor that uses this world's words and is neither a fact nor a rule."""
        rng = self.rng
        boolean_predicates = [predicate for predicate in self.sampler.predicates if predicate.measure is None]
        if len(boolean_predicates) < 2 or rng.random() < 0.3:
            return attach_label(self._sample_prose(), UNREAD)
        condition, conclusion = (
            self._label_literal(self.sampler.sample_literal(None, predicate), UNREAD)
            for predicate in rng.sample(boolean_predicates, 2)
        )
        fact = self._label_literal(
            self.sampler.sample_literal(rng.choice(self.world.entities), conclusion.claim.predicate), UNREAD
        )
        slots = self.renderer.build_rule_slots([condition], [], [conclusion])
        slots.factories |= self._build_word_slots() | {
            "fact": lambda: self.renderer.render_facts([fact]),
            "rule": lambda: _lowercase_first(strip_labels(self.renderer.render_rule([condition], [], [conclusion]))),
            "prose": lambda: _lowercase_first(self._sample_prose()),
        }
        template = self.renderer.sample_template(wordings.UNREADABLE)
        text = strip_labels(template.format_map(slots))
        is_hedged = "hedged" not in template or any(word in text for word in wordings.HEDGES.split("|"))
        return attach_label(text if is_hedged else self._sample_prose(), UNREAD)

    def _vary_spelling(self, text: str) -> str:
        if self.rng.random() < 0.4:
            text = self.renderer.apply_contractions(text)
        return self.renderer.emphasize_operators(text) if self.rng.random() < 0.04 else text

    def _finalize_sentence(self, text: str, allow_opening: bool) -> str:
        text = self._vary_spelling(text)
        if allow_opening and self.rng.random() < 0.04 and UNREAD not in text:
            text = f"{self.renderer.sample_template(wordings.OPENINGS)} {_lowercase_first(text)}"
        return capitalize_first(text)


def _replace_sign(statement: Statement, sign: bool) -> Statement:
    """Change the sign that is rendered, and keep the label."""
    return replace(statement, claim=replace(statement.claim, sign=sign))


def _pronominalize_subject(statement: Statement) -> Statement:
    assert statement.subject is not None
    return replace(statement, subject=replace(statement.subject, name=statement.subject.pronoun))


def _lowercase_first(text: str) -> str:
    return text[0].lower() + text[1:] if text[:2] != "I " else text


def _align_row(texts: list[str], answer: str, max_sentence_words: int) -> Row | None:
    """Build a row from labeled sentences. The last of `texts` is the question."""
    labels: list[str] = []
    for text in texts:
        sentence_labels = [
            label.split(NUMBER_LABEL_SEPARATOR)[0 if math.isnan(parse_number(word)) else -1]
            if NUMBER_LABEL_SEPARATOR in label
            else label
            for span, label in split_labeled_spans(text, READ)
            for word in split_words(span, LEMMAS)
        ]
        if len(sentence_labels) >= max_sentence_words or len(sentence_labels) != len(
            split_words(strip_labels(text), LEMMAS)
        ):
            return None
        labels += map(sys.intern, sentence_labels)
    *sentences, question = map(strip_labels, texts)
    context = " ".join(sentences)
    if len(split_sentences(context)) != len(sentences):
        return None
    return Row(0, question, context, answer, word_labels=tuple(labels))
