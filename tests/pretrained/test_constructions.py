"""Each construction of the grammar: a row that it decides, and a similar row that it must not decide."""

import pytest

from .helpers import get_accepted_answers

SWIM, SWIMS = "Members can swim.", "Can Bo swim?"
PASS = "Anyone who has a pass can swim."
GRANT = "Does Bo get a grant?"

# A context with a placeholder, a question, its answer, a text that proves that answer, and a text that does not.
CONSTRUCTIONS = {
    "definite apposition": (f"{SWIM} Bo, the cook, {{}} a member.", SWIMS, "True", "is", "was"),
    "apposition as premise": (f"{SWIM} Bo, {{}} member, sings.", SWIMS, "True", "another", "a former"),
    "apposition before a past verb": (
        "Bo, a cook, {} the form.",
        "Did Bo sign the form?",
        "True",
        "signed",
        "can sign",
    ),
    "list of subjects": (f"{SWIM} Bo, the member, {{}}.", SWIMS, "True", "sings", "and Cy sing"),
    "description before a name": (f"{SWIM} Ana sings. Her son {{}} is a member.", SWIMS, "True", "Bo", "Bo's friend"),
    "final apposition": (f"{SWIM} Ana works for Bo, a member{{}}.", SWIMS, "True", "", ", and a cook"),
    "pronoun after an apposition": (f"{PASS} Bo, a cook, {{}}. He has a pass.", SWIMS, "True", "sings", "met Tom"),
    "pronoun after a relative clause": (
        f"{PASS} Bo is a cook who {{}} he has a pass.",
        SWIMS,
        "True",
        "sings, and",
        "says that Cy sings, and",
    ),
    "plural pronoun": (f"{SWIM} Ana and Bo {{}}. They are members.", SWIMS, "True", "are cooks", "are with guests"),
    "possession of a variable": (
        "If a pupil's score is over 90, the pupil gets a grant. Bo is a pupil. {} score is 95.",
        GRANT,
        "True",
        "Bo's",
        "Cy's",
    ),
    "pronoun for a possession": (
        "If a {0}'s tire is flat, it is replaced. Bo is a {0}. Bo's tire is flat.",
        "Is Bo's tire replaced?",
        "True",
        "driver",
        "truck",
    ),
    "plural possessive": (
        "Guests must sign the {} book. Bo is a guest.",
        "Must Bo sign the visitors' book?",
        "True",
        "visitors'",
        "members'",
    ),
    "adjective after a variable": (
        "Anyone eligible for a loan can swim. Bo is eligible for a {}.",
        SWIMS,
        "True",
        "loan",
        "pass",
    ),
    "staff": ("Staff can swim. Bo is {}.", SWIMS, "True", "on the staff", "on the staff bus"),
    "compound role": ("Officers can swim. Bo is a {} officer.", SWIMS, "True", "council", "trainee"),
    "continuing role": (f"{SWIM} Bo {{}} a member for two years.", SWIMS, "True", "has been", "was"),
    "occupation": ("Cooks can swim. Bo {} as a cook.", SWIMS, "True", "works", "worked"),
    "becoming": (f"{SWIM} Cooks {{}} members. Bo is a cook.", SWIMS, "True", "become", "can become"),
    "classification": (f"{SWIM} Bo {{}} as a member.", SWIMS, "True", "is classed", "is dressed"),
    "negative prefix": ("Non-members cannot swim. Bo is {}.", SWIMS, "False", "not a member", "a member"),
    "antonym": ("Only full-time staff can swim. Bo is a {} member of staff.", SWIMS, "False", "part-time", "new"),
    "gerund in a complement": (
        "Cooks working at night can swim. Bo is a cook working at {}.",
        SWIMS,
        "True",
        "night",
        "noon",
    ),
    "intransitive conjunct": ("Bo is a cook and {} late.", "Did Bo arrive late?", "True", "arrived", "may arrive"),
    "repeated relative pronoun": (
        "Cooks who sing {} who dance can swim. Bo is a cook. Bo sings.",
        SWIMS,
        "True",
        "or",
        "and",
    ),
    "alternative possessions": ("Anyone with a key {} a pass can swim. Bo has a key.", SWIMS, "True", "or", "and"),
    "negated second object": (f"{PASS} Bo has a {{}}.", SWIMS, "True", "pass but no key", "key but no pass"),
    "disjunction in a conclusion": (
        "Cooks get a {}. Bo is a cook.",
        GRANT,
        "True",
        "grant and are either paid or fed",
        "grant or a loan",
    ),
    "neither of two names": ("{} Bo has a pass.", "Does Bo have a pass?", "False", "Neither Ana nor", "Either Ana or"),
    "negated ellipsis": ("Members can swim, but guests {}. Bo is a guest.", SWIMS, "False", "cannot", "do not"),
    "ellipsis with too": (f"{SWIM} Guests {{}} too. Bo is a guest.", SWIMS, "True", "can", "are"),
    "prohibition with without": ("No one can swim without a pass. Bo has {} pass.", SWIMS, "False", "no", "a"),
    "required object": ("A pass is required to swim. Bo has {} pass.", SWIMS, "False", "no", "a"),
    "purpose without a comma": ("To swim you must be over 16. Bo is {}.", SWIMS, "False", "14", "17"),
    "future obligation": ("Cooks will {} to pay. Bo is a cook.", "Must Bo pay?", "True", "need", "want"),
    "verbs of getting": ("Cooks {} a grant. Bo is a cook.", GRANT, "True", "are awarded", "award"),
    "qualifying": ("Bo {} for a grant.", "Is Bo eligible for a grant?", "True", "qualifies", "applies"),
    "ineligibility": ("Bo is {} for a grant.", "Can Bo get a grant?", "False", "not eligible", "eligible"),
    "exclusive benefit": ("Only cooks get a grant. Bo is {} cook.", "Can Bo get a grant?", "False", "not a", "a"),
    "availability": (
        "The gym is {} members. Bo is a member.",
        "Is the gym open to Bo?",
        "True",
        "open to",
        "reserved for",
    ),
    "restricted access": (
        "Members can use the gym. Bo is a member. The {} is reserved for staff.",
        "Can Bo use the gym?",
        "True",
        "pool",
        "gym",
    ),
    "first-person rule": (
        "We {} any order that is late. The order is late.",
        "Is the order refunded?",
        "True",
        "refund",
        "may refund",
    ),
    "universal adjunct": ("Bo cannot swim {}.", SWIMS, "False", "under any circumstances", "at all times"),
    "deadline": (
        "Anyone who pays within 14 days of joining can swim. Bo paid 6 days {} joining.",
        SWIMS,
        "True",
        "after",
        "before",
    ),
    "dimension": ("Anyone taller than 2 metres can swim. Bo is 3 metres {}.", SWIMS, "True", "tall", "wide"),
    "value": ("Cars worth over $900 are insured. The car is worth ${}.", "Is the car insured?", "True", "950", "850"),
    "duration": (
        "Talks longer than 90 minutes are taped. The talk lasts {}.",
        "Is the talk taped?",
        "True",
        "2 hours",
        "1 hour",
    ),
    "connective": (f"{SWIM} Bo, {{}}, is a member.", SWIMS, "True", "meanwhile", "supposedly"),
    "setting": ("At {}, members can swim. Bo is a member.", SWIMS, "True", "Acme", "Christmas"),
    "second setting": ("At Acme, members can swim. Bo is a member{}.", SWIMS, "True", "", " at Zenith"),
    "title with a subtitle": (
        f"{{}}: pool and sauna\n\n{SWIM} Bo is a member.",
        SWIMS,
        "True",
        "Riverside club",
        "Old handbook",
    ),
    "unrelated defeater": (
        f"{SWIM} Members who are late lose {{}}. Bo is a member.",
        SWIMS,
        "True",
        "their deposit",
        "this right",
    ),
    "applicable defeater": (
        f"{SWIM} Members with fines lose their card. Bo is a member who owes a {{}}.",
        SWIMS,
        "True",
        "favor",
        "fine",
    ),
    "override for a name": (f"{SWIM} Bo is a member. {{}}Bo cannot swim.", SWIMS, "False", "However, ", ""),
    "elliptical override": (
        f"{SWIM} {{}} cannot. Bo is a member and a child.",
        SWIMS,
        "False",
        "However, children",
        "Children",
    ),
    "refuted override": (
        f"{SWIM} Exception: children cannot swim. Bo is a member{{}}.",
        SWIMS,
        "True",
        " and is not a child",
        "",
    ),
}


@pytest.mark.parametrize("name", CONSTRUCTIONS)
def test_construction_decides_only_matching_row(name):
    template, question, expected, deciding_text, other_text = CONSTRUCTIONS[name]
    assert get_accepted_answers(template.format(deciding_text), question) == {expected}
    assert get_accepted_answers(template.format(other_text), question) == set()
