"""The rewrites of the pretrained adapter's input, and the stability of word keys."""

from types import SimpleNamespace

import lemminflect
import pytest

from relit_hf.text import english
from relit_hf.text.normalization import normalize_context, normalize_question
from relit_hf.text.words import LEMMAS_EXCEPT_NAMES, hash_word


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Interns CANNOT approve it.", "Interns cannot approve it."),
        ("Interns can **not** use the VPN.", "Interns can not use the VPN."),
        ("<b>Ana is <i>not</i> late.</b>&nbsp;", "Ana is not late."),
        ("Ana ~~is~~ 2 * 3 * 4 or snake_case_name.", "Ana ~~is~~ 2 * 3 * 4 or snake_case_name."),
        ("IS FELIX A NURSE?", "Is Felix a nurse?"),
        ("Interns cant approve it.", "Interns can't approve it."),
        ("Interns are prohibited from approving it.", "Interns are not allowed to approve it."),
        ("Ana is no longer a manager.", "Ana is not a manager."),
        ("The film is no longer than 2 hours.", "The film is no longer than 2 hours."),
        ("Orders that exceed $50 ship.", "Orders that are over $50 ship."),
        ("It is $2.5 million, or \u20ac9,99, or $1,000.", "It is $2500000, or \u20ac9.99, or $1,000."),
        ("Her father, Neil, swims.", "Neil, her father, swims."),
        ("The Spanish course is full.", "The Spanish course is full."),
        ("Bo (a cook) has order #12.", "Bo, a cook, has order 12."),
        ("Bo is a cook, age 19.", "Bo is a cook aged 19."),
        ("Guests, however, cannot swim.", "However, guests cannot swim."),
        ("No one but members can swim.", "Only members can swim."),
        ("We do not insure vans unless they are new.", "Vans are not insured unless they are new."),
        ("We give members who pay a key.", "We give members who pay a key."),
        ("The gym is open to members only.", "Only members can access the gym."),
        ("The gym is not reserved for members.", "The gym is not reserved for members."),
        ("Ana has two hundred and five points.", "Ana has 205 points."),
    ],
)
def test_normalization_rewrites_sentence(text, expected):
    assert normalize_context(text) == normalize_question(text) == expected


@pytest.mark.parametrize(
    ("rule", "fact", "expected"),
    [
        ("Parcels over 2 kg ship.", "It weighs 2500 g.", "It weighs 2.5 kg."),
        (
            "Staff who work for at least two years stay.",
            "Ana has worked for 30 months.",
            "Ana has worked for 2.5 years.",
        ),
        ("Staff who work for at least two years stay.", "Ana gets 25 days of leave.", "Ana gets 25 days of leave."),
        ("Staff who work for over one month stay.", "Ana worked for 31 days.", "Ana worked for 31 days."),
    ],
)
def test_unit_conversion_applies_only_within_one_quantity(rule, fact, expected):
    assert normalize_context(f"{rule} {fact}").split("\n\n") == [rule, expected]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Staff stay if:\n- they cook\n- they sing", ["Staff stay if they cook and they sing."] * 3),
        ("Staff stay if:\n- they cook, or\n- they sing.", ["Staff stay if they cook or they sing."] * 3),
        ("Staff cannot:\n- cook\n- sing", ["Staff cannot cook.", "Staff cannot cook.", "Staff cannot sing."]),
        ("Rules:\n- Staff cook.", ["Rules:", "Staff cook."]),
        ("Tom claims:\n- Ana cooks.\n\nBo sings.", ["Tom claims: Ana cooks.", "Tom claims: Ana cooks.", "Bo sings."]),
    ],
)
def test_list_rewrite_keeps_sentence_count(text, expected):
    assert normalize_context(text).split("\n\n") == expected


def test_word_keys_of_pretrained_adapter_distinguish_names():
    assert hash_word("Ann", LEMMAS_EXCEPT_NAMES) != hash_word("Anne", LEMMAS_EXCEPT_NAMES)
    assert hash_word("Wumpuses", LEMMAS_EXCEPT_NAMES) == hash_word("wumpuses", english.LEMMAS)


def test_lemma_lookup_matches_lemminflect():
    lines, overrides = english._load_lemma_table()
    for word in {line.split(",")[0].lower() for line in (*lines[::40], *overrides)} | {"zorp", "1,000"}:
        expected = {part_of_speech: lemmas[0] for part_of_speech, lemmas in lemminflect.getAllLemmas(word).items()}
        assert english.get_lemmas(word) == expected


@pytest.mark.parametrize(
    ("package", "version"), [("pystemmer", "3.1.0"), ("pystemmer", "3.20"), ("lemminflect", "0.2.3")]
)
def test_release_validation_rejects_other_word_keys(monkeypatch, package, version):
    english.validate_release(package)
    monkeypatch.setattr(english, "distribution", lambda name: SimpleNamespace(version=version))
    with pytest.raises(ImportError, match=f"{package} {version} is installed"):
        english.validate_release(package)
