"""Rendering a list with a lead-in, and a rule with an exception."""

from dataclasses import replace

from relit_hf.pretrained.word_roles import READ

from . import wordings
from .phrases import AUXILIARIES, PLURAL, SINGULAR, Claim, conjugate_auxiliaries
from .sentences import SentenceRenderer, Slots, Statement


class PassageRenderer(SentenceRenderer):
    """A list is rendered as text normalization leaves it: one sentence of the lead-in and its joined items."""

    def render_condition_list(
        self, list_type: str, scope: list[Statement], items: list[Statement], conclusion: Statement
    ) -> str:
        """`list_type` is "all" or "any" for sufficient conditions, and "required" for necessary ones."""
        claims = [item.claim for item in items]
        if list_type == "required":  # the rule is the contrapositive of its text
            claims = [replace(claim, sign=not claim.sign) for claim in claims]
            conclusion = replace(conclusion, claim=replace(conclusion.claim, sign=True))
        templates = wordings.REQUIREMENT_LEAD_INS if list_type == "required" else wordings.CONDITION_LEAD_INS
        if scope:
            templates = [template for template in templates if "who" in template]
        if conclusion.claim.predicate.style == "must":  # an infinitive would lose the modal verb
            templates = [template for template in templates if "be_then" not in template]
        template = self.sample_template(templates)
        lead_in = template.format_map(self.build_rule_slots(scope, [], [conclusion]))

        last_word = template.split()[-1]
        is_second_person = "you" in template.lower().split()
        noun_number = PLURAL if "{who2}" in template else SINGULAR
        if last_word in ("must", "to"):
            claims.sort(key=lambda claim: not claim.sign)  # in "must not run and swim", "not" could cover both
            texts = [self._render_requirement(claim, noun_number) for claim in claims]
        else:
            is_singular = last_word != "they" and "{a_who}" in template and self.rng.random() < 0.5
            pronoun = "you" if is_second_person else "it" if is_singular else "they"
            subject = "" if last_word == pronoun else f"{pronoun} "
            number = SINGULAR if is_singular else PLURAL
            texts = [subject + self.render_verb_phrase(claim, number, noun_number) for claim in claims]
        return f"{lead_in} {(' or ' if list_type == 'any' else ' and ').join(texts)}"

    def render_modal_list(self, conditions: list[Statement], conclusions: list[Statement]) -> str:
        """A lead-in that ends in a modal verb, such as "Members may not", and one action for each item."""
        claims = [conclusion.claim for conclusion in conclusions]
        template = self.sample_template(wordings.MODAL_LEAD_INS if conditions else ["You", "Everyone"])
        number = PLURAL if template.endswith(("2}", "You")) else SINGULAR
        # "Everyone cannot" has an ambiguous scope.
        if not claims[0].sign and template == "Everyone":
            template, number = "You", PLURAL
        auxiliary = self.sample_variant(AUXILIARIES[claims[0].predicate.style][not claims[0].sign])
        subject = template.format_map(self.build_rule_slots(conditions, [], conclusions))
        tag = "VBG" if auxiliary.endswith(" from") else None
        texts = [self.render_action(claim, tag, number) for claim in claims]
        conjunction = " and " if claims[0].sign else self.sample_variant(" or | or | and ")
        return f"{subject} {conjugate_auxiliaries(auxiliary, number)} {conjunction.join(texts)}"

    def _render_requirement(self, claim: Claim, noun_number: int) -> str:
        """An item after "must"."""
        if claim.is_copular:
            text = f"be {self.render_complement(claim, noun_number)}"
        elif claim.predicate.style == "perfect":
            text = f"have {self.render_action(claim, 'VBN', SINGULAR)}"
        else:
            text = self.render_action(claim, None, SINGULAR)
        return text if claim.sign else f"not {text}"

    def render_exception(self, conditions: list[Statement], exception: Statement, conclusion: Statement) -> str:
        """A universal rule with `exception` after its subject or at its end."""
        slots = self.build_rule_slots(conditions, [], [conclusion])
        exception_slots = self.build_rule_slots([exception], [], [conclusion])
        slots.factories |= {
            "exempt": lambda: self._render_exempt_group(conditions, exception.claim, exception_slots),
            "exempt_if": lambda: f"they {exception_slots['ifs2']}",
        }
        if conditions:
            rule_templates = (
                wordings.WITH_NOUN if conclusion.claim.sign or self.rng.random() < 0.8 else wordings.WITH_NO
            )
            infix_templates = wordings.EXCEPT_INFIX
        elif conclusion.claim.sign:
            rule_templates, infix_templates = wordings.FOR_ALL, wordings.EXCEPT_INFIX_FOR_ALL
        else:
            rule_templates, infix_templates = wordings.FOR_NONE, wordings.EXCEPT_INFIX_FOR_NONE
        if self.rng.random() < 0.3:
            return self.sample_template(infix_templates).format_map(slots)
        rule = self.sample_template(rule_templates).format_map(slots)
        return rule + self.sample_variant(", |, | ") + self.sample_template(wordings.EXCEPT).format_map(slots)

    def _render_exempt_group(self, conditions: list[Statement], exception: Claim, exception_slots: Slots) -> str:
        """Such as "interns", "members with a fine" or "those who are late"."""
        if exception.is_kind:
            return self.render_noun(exception, PLURAL)
        kinds = [replace(condition.claim, label=READ) for condition in conditions if condition.claim.is_kind]
        if self.rng.random() < 0.55:
            return self.render_noun_phrase([*kinds[:1], exception], [], PLURAL)
        if self.rng.random() < 0.5 and (postmodifier := self.render_postmodifier(exception, PLURAL)):
            return f"those {postmodifier}"
        template = self.sample_variant("those who {ifs2}|those who {ifs2}|those that {ifs2}|anyone who {ifs}")
        return template.format_map(exception_slots)
