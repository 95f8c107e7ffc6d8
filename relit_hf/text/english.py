"""The English data of `stemmer="lemmas"`: lemmas, function words and numbers.

Saved adapters depend on these lists, so a change to them needs a new format version.
"""

import gzip
import math
from bisect import bisect_left
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.metadata import distribution
from pathlib import Path

import regex

LEMMAS = "lemmas"
# Phrase links skip these, so "Does Ann own a dog?" shares the phrase "Ann own dog" with "Ann doesn't own any dogs."
FUNCTION_WORDS = frozenset(
    """
    a an the any some every each all both either neither no this that these those its his her their your my our
    am is are was were be been being do does did will would shall should must can cannot could may might
    not nor never 's 're 'll 've 'd 'm
    to of for in on at with by from as into onto per
    and or but if then when whenever unless only so yet than who whom whose which whoever whatever
    it he she they them him you we
    also always already automatically certainly currently definitely indeed now quite really still too very therefore
    """.split()
)
NUMBER_WORDS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen""".split()
_TENS = dict(zip("twenty thirty forty fifty sixty seventy eighty ninety".split(), range(20, 100, 10), strict=True))
_NUMBER_VALUES = {word: value for value, word in enumerate(NUMBER_WORDS)} | _TENS
_NUMBER_VALUES |= {
    f"{tens_word}-{NUMBER_WORDS[units]}": value + units for tens_word, value in _TENS.items() for units in range(1, 10)
}
_DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3}){1,3}|[0-9]{1,12})(?:\.[0-9]+)?"
_NUMBER = regex.compile(rf"[-\u2212]?{_DIGITS}")
# Words that the general pattern would split or join incorrectly.
SPECIAL_WORDS = "|".join(
    [
        rf"(?<!\S)[-\u2212]{_DIGITS}",
        r"[0-9]{1,3}(?:,[0-9]{3})+(?:\.[0-9]+)?",
        rf"{_DIGITS}(?=[a-z]{{1,3}}\b)",  # the 23 of 23kg
        r"[A-Za-z]{1,9}n['\u2019]t\b",
        r"(?<=\w)['\u2019](?:s|re|ll|ve|d|m)\b",
    ]
)


def is_function_word(word: str) -> bool:
    """Whether `word` is in `FUNCTION_WORDS`, is a negative contraction, or is punctuation."""
    word = word.lower().replace("\u2019", "'")
    return word in FUNCTION_WORDS or word.endswith("n't") or not any(map(str.isalnum, word))


def parse_number(word: str) -> float:
    """The number that `word` spells, or NaN."""
    if _NUMBER.fullmatch(word):
        return float(word.replace(",", "").replace("\u2212", "-"))
    return _NUMBER_VALUES.get(word.lower(), math.nan)


# The releases that define the word keys of saved adapters. pyproject.toml pins the same ones.
PINNED_RELEASES = {"lemminflect": "0.2.4", "pystemmer": "3.2"}


def validate_release(package: str) -> None:
    """Raise `ImportError` if the installed `package` may produce other word keys than its pinned release."""
    installed, expected = distribution(package).version, PINNED_RELEASES[package]
    if not f"{installed}.".startswith(f"{expected}."):
        raise ImportError(
            f"{package} {installed} is installed, but word keys are defined by {expected}, and another release can "
            f"change an adapter's answers. Run: pip install '{package}=={expected}.*'"
        )


@cache
def _load_lemma_table() -> tuple[list[str], list[str]]:
    """LemmInflect's dictionary and overrides as sorted CSV lines. Its own loader parses every line at first use."""
    validate_release("lemminflect")
    directory = Path(str(distribution("lemminflect").locate_file("lemminflect/resources")))
    lines = gzip.decompress((directory / "lemma_lu.csv.gz").read_bytes()).decode().splitlines()
    overrides = (directory / "lemma_overrides.csv").read_text(encoding="utf-8").splitlines()
    return sorted(lines), sorted(line.strip() for line in overrides if not line.startswith("#"))


@lru_cache(maxsize=2**16)
def get_lemmas(word: str) -> Mapping[str, str]:
    """The first lemma of the lowercase `word` for each part of speech (NOUN, VERB, ADJ, ADV, AUX) that it has."""
    lemmas = {}
    for lines in _load_lemma_table():
        for line in lines[bisect_left(lines, f"{word},") : bisect_left(lines, f"{word}-")]:  # "-" follows "," in ASCII
            _, part_of_speech, spellings = line.split(",")
            lemmas[part_of_speech.upper()] = spellings.split("/")[0].lower()
    return lemmas


def lemmatize(word: str) -> str | None:
    """The form shared by "pay", "pays" and "paid", or by "man" and "men". None if the dictionary lacks `word`."""
    lemma = None
    for _ in range(2):  # "buildings" must get the same lemma as "building"
        if lemmas := get_lemmas(word.lower()):
            lemma = word = lemmas.get("VERB") or lemmas.get("NOUN") or word
    return lemma
