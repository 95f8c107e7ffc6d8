"""Each guard against a wrong proof: a row that the verifier decides, and a similar row that it must not decide."""

import time

import pytest

from .helpers import get_accepted_answers

SWIMS, MEMBERS = "Can Bo swim?", "Members can swim."

# A context with a placeholder, a question, a text that proves True, and a text that proves nothing.
GUARDS = {
    "relative clause attachment": ("Bo is a guest with a {} who is sick.", "Is Bo sick?", "pass", "child"),
    "object of a preposition": (MEMBERS + " Bo is in charge of cooks and {}.", SWIMS, "is a member", "members"),
    "coordinated agent": (MEMBERS + " Bo is {} and a member.", SWIMS, "from Rome", "helped by Ana"),
    "coordinated infinitive": ("Cooks {} pay and leave. Bo is a cook.", "Does Bo leave?", "always", "agree to"),
    "indefinite subject": ("A member is {}. Bo is a member.", "Is Bo {}?", "insured", "sick"),
    "progressive bare plural": ("Guests are {}. Bo is a guest.", "Is Bo {}?", "insured", "waiting"),
    "habit for a past event": ("Bo {} the fee.", "Has Bo paid the fee?", "paid", "pays"),
    "perfect state": ("Anyone who has a pass can swim. Bo {} a pass.", SWIMS, "has", "has had"),
    "past employment": ("Anyone who works for Acme can swim. Bo {} for Acme.", SWIMS, "works", "worked"),
    "role modifier": ("{0} drivers can swim. Bo is a {0} nurse and a driver.", SWIMS, "friendly", "licensed"),
    "future role": (MEMBERS + " Bo is a member from {}.", SWIMS, "Rome", "next week"),
    "collective amount": ("{} Ana and Bo paid $90.", "Did Bo pay over $80?", "Both", ""),
    "measure without a unit": ("Bo {} 90.", "Is Bo over 65?", "is", "weighs"),
    "duration for an age": ("The lease {}.", "Is the lease over 3 years old?", "is 5 years old", "lasts 5 years"),
    "article of few": ("Bo has {} friends.", "Does Bo have a few friends?", "a few", "few"),
    "considered for": ("Bo is considered {}.", "Is Bo {}?", "a cook", "for a job"),
    "distant override": (
        "Children cannot swim. {} However, members can swim. Bo is a child and a member.",
        SWIMS,
        "",
        "Guests cannot dive.",
    ),
    "child for a non-adult": (MEMBERS + " Only adults can swim. Bo is a member and a {}.", SWIMS, "cook", "child"),
    "declined entitlement": ("Bo is entitled to a refund. Bo {} it.", "Does Bo get a refund?", "wants", "declined"),
    "withdrawn possession": (MEMBERS + " Bo is a member. His card has {}.", SWIMS, "arrived", "expired"),
    "scope in a heading": ("{}\n\n" + MEMBERS + " Bo is a member.", SWIMS, "Pool rules", "Gold tier"),
}


@pytest.mark.parametrize("name", GUARDS)
def test_guard_rejects_only_unsound_proof(name):
    context, question, sound_text, unsound_text = GUARDS[name]
    assert get_accepted_answers(context.format(sound_text), question.format(sound_text)) == {"True"}
    assert get_accepted_answers(context.format(unsound_text), question.format(unsound_text)) == set()


def test_prohibited_combination_does_not_prohibit_its_parts():
    context = "No member can drink {} drive. Bo is a member."
    assert get_accepted_answers(context.format("or"), "Can Bo drive?") == {"False"}
    assert get_accepted_answers(context.format("and") + " Bo can drink.", "Can Bo drive?") == set()


def test_only_age_sense_of_minor_and_child_excludes_adult():
    rule = "Only adults can swim."
    assert get_accepted_answers(f"{rule} Bo is a minor.", SWIMS) == {"False"}
    assert get_accepted_answers(f"{rule} Bo is a minor poet.", SWIMS) == set()
    assert get_accepted_answers(f"{rule} Ana's child sings.", "Can Ana's child swim?") == set()


def test_long_sentence_is_rejected_in_bounded_time():
    start = time.process_time()
    assert get_accepted_answers("can only " * 10_000, SWIMS) == set()
    assert time.process_time() - start < 10
