"""Unknown needs evidence that the text is silent, and not merely worded differently."""

import pytest

from relit_hf.pretrained.abstention import verify_answer

from .helpers import verify_row

SWIMS = "Can Bo swim?"

# Each value has a context with a placeholder, a question, a text that nearly decides it, and a text that does not.
NEAR_MISSES = {
    "unstated kind": ("Members who have a pass can swim. Bo has a {}.", SWIMS, "pass", "key"),
    "modifier of a kind": ("Full-time staff can swim. Bo is {}.", SWIMS, "full-time", "tall"),
    "partial kind": ("{} can swim. Bo is a member.", SWIMS, "Members of the club", "Gold members"),
    "additional words": ("Anyone who owes a fine can swim. Bo {} a large fine.", SWIMS, "owes", "does not owe"),
    "other verb": ("Anyone who owns a van can swim. Bo bought a {}.", SWIMS, "van", "hat"),
    "past state": ("Anyone who is a member can swim. Bo {} a member.", SWIMS, "was", "must be"),
    "object pronoun": ("Anyone who has signed the form can swim. Bo has {} it.", SWIMS, "signed", "seen"),
    "other measure": ("Anyone with over 10 days left can swim. Bo has {} days of leave.", SWIMS, "12", "8"),
    "description": ("The landlord can swim. Bo is the {}.", SWIMS, "landlord", "cook"),
    "passive": ("The van is owned by {}. Cy owns the van.", "Does Bo own the van?", "Bo", "Cy"),
    "earlier rule": ("Cooks can swim. Staff who bake are cooks. Bo {}.", SWIMS, "bakes", "sings"),
    "unmatched predicate": ("Bo {}.", "Does Bo own the piano?", "sold his piano to Cy", "owns the violin"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_unknown_is_rejected_only_for_near_miss(name):
    template, question, near_text, other_text = NEAR_MISSES[name]
    abstention = verify_answer(verify_row(template.format(near_text), question), "Unknown")
    assert abstention.cause == "near miss" and abstention.sentences
    assert verify_answer(verify_row(template.format(other_text), question), "Unknown") is None


def test_near_miss_names_rule_and_fact():
    verification = verify_row("Cy sings. Anyone who owns a van can swim. Bo bought a van.", SWIMS)
    assert verify_answer(verification, "Unknown").sentences == (1, 2)
