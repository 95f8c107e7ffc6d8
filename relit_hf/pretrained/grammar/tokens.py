"""Split a sentence into the grammar's tokens, with contractions expanded and each comparison as one token.

Words after the first keep their capital letter, so a name never matches a closed word class and is never lemmatized.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import lru_cache

from ...text.english import LEMMAS, parse_number
from ...text.words import split_words
from .formulas import Quantity
from .lexicon import AUXILIARIES, FOCUS_ADVERBS

Tokens = tuple[str, ...]

MAX_SENTENCE_LENGTH = 64  # tokens; parsing time is polynomial in the length


def _compile_rewrites(replacements: Mapping[str, str]) -> Callable[[str], str]:
    """A function that applies `replacements` in order. Each key is a pattern of whole tokens."""
    rewrites = [
        (re.compile(rf"(?<!\S)(?:{pattern})(?!\S)"), replacement) for pattern, replacement in replacements.items()
    ]
    any_pattern = re.compile(rf"(?<!\S)(?:{'|'.join(replacements)})(?!\S)")  # most sentences need only this search

    def rewrite_text(text: str) -> str:
        for pattern, replacement in rewrites if any_pattern.search(text) else ():
            text = pattern.sub(replacement, text)
        return text

    return rewrite_text


_VALUE = r"#=(\S+)"
_UNIT = r"((?: [^\s#,]+){0,2}?)"
_PREFIX_COMPARATORS = {
    "<=": "at most|up to|no more than|no older than|no longer than|a maximum of",
    ">=": "at least|no less than|a minimum of",
    ">": "over|more than|above|greater than|higher than|longer than|larger than|heavier than|older than|in excess of",
    "<": "under|less than|fewer than|below|lower than|shorter than|smaller than|lighter than|younger than",
    "=": "exactly|only",
}
_rewrite_words = _compile_rewrites(
    {
        "cannot|can't": "can not",
        "won't": "will not",
        r"(\w+)n't": r"\1 not",
        "'re": "are",
        "'m": "am",
        "'ve": "have",
        "'ll": "will",
        "'s been": "has been",
        ", whereas": ";",
        "(he|she|it|that) 's": r"\1 is",
        "he or she": "he",
        "need not": "needn't",
        "^no #=1.0|no #=1.0(?= who| that| can| may| is)|no-one|no person": "nobody",
        "(?<!the )#=1.0 who": "anyone who",
        "as well as": "and",
        "a few": "several",  # without its article, it would match "few"
        "(?:, )?(?:too|as well)(?=$| ,| and| but)": "",
        r"#=(\d+)\.0 : #=(\d+)\.0": r"\1:\2",
        r"(\S*\d) am": r"\1 a.m",
        "(years|months|weeks|days|hours|minutes) '": r"\1 of",
        r"^([^']+s) '(?= \w[^']*$)": r"\1 's",
        "(and|or) who": r"\1",
        "will (?:need|have) to": "must",
        "will not (?:need|have) to": "needn't",
        "not yet": "not",
        "anything but|far from": "hardly",
        "rather than": "instead of",
        ", (?:and )?so(?= he| she| it| they)": ";",
        "(not .*) yet$": r"\1",
        "no longer(?! than)": "never",
        r"(have|has) got (?=a|an|no)(\w+)": r"\1 \2",
        r"members? of (?:the )?((?:\w+ )?staff)": r"\1",
        "staff members?": "staff",
    }
)
_rewrite_quantities = _compile_rewrites(
    {
        rf"([$\u00a3\u20ac]) {_VALUE}": r"#=\2 \1",
        rf"{_VALUE} dollars?": r"#=\1 $",
        rf"{_VALUE} euros?": "#=\\1 \u20ac",
        rf"{_VALUE} years? (?:old|of age)": r"#=\1",
        rf"the age of {_VALUE}": r"#=\1",
        rf"(?:(tall|deep|thick)er|(wide)r) than {_VALUE} (\w+)": r"#>\3 \4 \1\2",
        rf"({_VALUE} \w+) long": r"\1",
        rf"within {_VALUE} (\w+) of": r"#<=\1 \2 after",
        **{rf"(?:{phrases}) {_VALUE}": rf"#{symbol}\1" for symbol, phrases in _PREFIX_COMPARATORS.items()},
        rf"within {_VALUE}": r"after #<=\1",
        rf"{_VALUE}{_UNIT} (?:or (?:more|older|over|above|higher|longer)|and over)": r"#>=\1\2",
        rf"{_VALUE}{_UNIT} (?:or (?:less|fewer|younger|under|below|lower)|and under)": r"#<=\1\2",
        r"aged (#\S+)": r"\1",
    }
)
_AMBIGUOUS_NUMBER = re.compile(r"\u20ac ?\d+\.\d{3}\b")  # the period may separate thousands
_QUANTITY = re.compile(r"#([<>=]+)(.+)")


@lru_cache(maxsize=2**12)
def tokenize_sentence(sentence: str) -> Tokens:
    words = split_words(sentence.replace("\u2019", "'"), LEMMAS)
    if not words or _AMBIGUOUS_NUMBER.search(sentence):
        return ()
    is_name = words[0] in ("Will", "May", "A", "I") and not AUXILIARIES.isdisjoint(words[1:2])
    words[0] = words[0] if is_name else words[0].lower()
    text = " ".join(word if math.isnan(value := parse_number(word)) else f"#={float(value)}" for word in words)
    text = text.rstrip(" !:")
    tokens = _rewrite_quantities(_rewrite_words(text)).split()
    # After "not", and in a relative clause, an adverb such as "always" changes the meaning, so it stays.
    return tuple(
        token
        for previous, token in zip(["", *tokens], tokens, strict=False)
        if token not in FOCUS_ADVERBS or _is_significant_adverb(previous, token, tokens[-1] == "?")
    )


def _is_significant_adverb(previous: str, adverb: str, is_question: bool) -> bool:
    if adverb == "too":
        return True
    if previous == "not":
        return adverb not in ("currently", "now", "also")
    return adverb == "always" and (is_question or previous in ("who", "that", "which"))


def split_tokens(text: str) -> Tokens:
    return tuple(text.split())


def parse_quantity(token: str) -> Quantity | None:
    match = _QUANTITY.fullmatch(token)
    return Quantity(match[1], float(match[2])) if match else None
