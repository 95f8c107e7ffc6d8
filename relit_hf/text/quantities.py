"""Rewrite numbers, comparators and units in the notation that the pretrained adapter was trained on."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from .english import NUMBER_WORDS, is_function_word, lemmatize, parse_number

CURRENCY = "[$\u00a3\u20ac]"
DIGITS = r"\d+(?:,\d{3})*(?:\.\d+)?"
_SPELLED_NUMBER = "|".join([*NUMBER_WORDS, *"twenty thirty forty fifty sixty seventy eighty ninety".split()])
_SCALE = "hundred|thousand|million|billion"
_NUMBER = rf"(?:{DIGITS}|(?:{_SPELLED_NUMBER})(?:-(?:{_SPELLED_NUMBER}))?\b)"
_BEFORE_AMOUNT = rf"(?= {CURRENCY}?{_NUMBER})"
_SCALED_DIGITS = re.compile(rf"\b({DIGITS}) ({_SCALE})\b")
_COMPOUND_NUMBER = re.compile(
    rf"\b(?:a(?= (?:{_SCALE}))|{_SPELLED_NUMBER})(?:(?:-| |(?<=hundred) and )(?:{_SPELLED_NUMBER}|{_SCALE})\b)+"
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        rf"({CURRENCY}\d+),(\d\d?)\b(?![.,]\d)": r"\1.\2",  # a decimal comma
        rf"({CURRENCY}{DIGITS})[kK]\b": r"\1 thousand",
        r"(?:>=|\u2265) ?": "at least ",
        r"(?:<=|\u2264) ?": "at most ",
        r"(?<= )> ?(?=\W?\d)": "over ",
        r"(?<= )< ?(?=\W?\d)": "under ",
        rf"\bdo not exceed{_BEFORE_AMOUNT}": "are at most",
        rf"\bdoes not exceed{_BEFORE_AMOUNT}": "is at most",
        rf"\bnot exceeding{_BEFORE_AMOUNT}": "of at most",
        r"(?<!re)(?<!is)(?<!be) aged (?=between \d+ and \d|\d+ to \d)": " who are aged ",
        r"\baged (?:between (\d+) and|(\d+) to) (\d+)\b": r"at least \1\2 and at most \3",
        rf"\bexceeding{_BEFORE_AMOUNT}": "over",
        rf"\bexceeds{_BEFORE_AMOUNT}": "is over",
        rf"\b(that|which|who|they) exceed{_BEFORE_AMOUNT}": r"\1 are over",
        rf"\b(?:no|not) (?:fewer|less|lower) than{_BEFORE_AMOUNT}": "at least",
        rf"\b(?:no|not) (?:more|greater|higher) than{_BEFORE_AMOUNT}": "at most",
        r"\b(at (?:least|most)|(?:more|less) than|within|for over) an? (year|month|week|day|hour)\b": r"\1 one \2",
    }.items()
]

# For each dimension, the spellings of its units and their names in Pint. Pint alone would read "points" as a length.
_UNITS = {
    "time": "second minute hour day week fortnight month year decade",
    "mass": "gram g=gram kilogram kilo=kilogram kg=kilogram mg=milligram tonne ounce oz=ounce lb=pound",
    "length": "meter metre=meter kilometer kilometre=kilometer km=kilometer centimeter centimetre=centimeter "
    "cm=centimeter mm=millimeter mile yard foot feet=foot ft=foot inch inches=inch",
    "volume": "liter litre=liter ml=milliliter",
}
_UNIT_BY_SPELLING = {
    entry.partition("=")[0]: (dimension, entry.rpartition("=")[2])
    for dimension, entries in _UNITS.items()
    for entry in entries.split()
}
_MEASUREMENT = re.compile(
    r"(?P<comparator>\b(?:at least|at most|than|over|under|above|below|within|up to|minimum of|maximum of) )?"
    rf"(?<![\w.,$\u00a3\u20ac-])(?P<number>{_NUMBER}) ?(?P<unit>{'|'.join(_UNIT_BY_SPELLING)})s?\b"
    r"(?P<suffix> or (?:more|less|fewer|over|under|longer|older))?"
)
_DURATION_WORDS = frozenset("last lasts lasted lasting long longer shorter".split())  # they name no quantity
_CALENDAR_UNITS = {"month", "year", "decade"}
MAX_MEASUREMENTS = 200  # matching them with thresholds takes quadratic time
CALENDAR_TOLERANCE = 0.09  # a month has 28 to 31 days, so a converted value this close to a threshold is undecided


class _Measurement(NamedTuple):
    sentence_index: int
    match: re.Match[str]
    dimension: str
    unit: str
    neighbors: frozenset[str]  # the lemmas of the content words before and after it

    @property
    def is_threshold(self) -> bool:
        return bool(self.match["comparator"] or self.match["suffix"])

    @property
    def value(self) -> float:
        return parse_number(self.match["number"])


def normalize_numbers(sentence: str) -> str:
    """Write multiword numbers as digits, and comparators as the phrases that the adapter was trained on."""
    for pattern, replacement in _REWRITES:
        sentence = pattern.sub(replacement, sentence)
    return _COMPOUND_NUMBER.sub(_format_compound_number, _SCALED_DIGITS.sub(_format_scaled_digits, sentence))


def _format_number(value: float) -> str:
    return f"{value:.6f}".rstrip("0").rstrip(".")


def _format_scaled_digits(match: re.Match[str]) -> str:
    from text_to_num import text2num

    return _format_number(float(match[1].replace(",", "")) * text2num(match[2], "en"))


def _format_compound_number(match: re.Match[str]) -> str:
    from text_to_num import text2num

    try:
        return str(text2num(match[0].removeprefix("a "), "en"))
    except ValueError:  # adjacent numbers, as in "two ten-minute breaks"
        return match[0]


def convert_units(sentences: Sequence[str]) -> list[str]:
    """Convert each measurement to the unit of the thresholds on the same quantity, if they all have one unit."""
    matches = [(index, match) for index, sentence in enumerate(sentences) for match in _MEASUREMENT.finditer(sentence)]
    converted = list(sentences)
    if len({match["unit"] for _, match in matches}) < 2 or len(matches) > MAX_MEASUREMENTS:
        return converted
    measurements = [_create_measurement(index, match) for index, match in matches]
    all_thresholds = [measurement for measurement in measurements if measurement.is_threshold]
    for measurement in reversed(measurements):  # from the end, so that the offsets of earlier matches stay valid
        thresholds = [threshold for threshold in all_thresholds if _is_same_quantity(measurement, threshold)]
        if not measurement.is_threshold and (replacement := _convert_measurement(measurement, thresholds)):
            sentence, match = converted[measurement.sentence_index], measurement.match
            converted[measurement.sentence_index] = sentence[: match.start()] + replacement + sentence[match.end() :]
    return converted


def _create_measurement(sentence_index: int, match: re.Match[str]) -> _Measurement:
    preceding, following = (
        [
            lemmatize(word) or word
            for word in re.findall("[a-z]+", text.lower())
            if not is_function_word(word) and word not in _DURATION_WORDS
        ]
        for text in (match.string[: match.start()], match.string[match.end() :])
    )
    return _Measurement(
        sentence_index, match, *_UNIT_BY_SPELLING[match["unit"]], frozenset(preceding[-1:] + following[:1])
    )


def _is_same_quantity(measurement: _Measurement, threshold: _Measurement) -> bool:
    """Rules often mention unrelated durations, such as tenure and leave, so durations must share a neighbor too."""
    if measurement.dimension != threshold.dimension:
        return False
    return measurement.dimension != "time" or bool(measurement.neighbors & threshold.neighbors - {"have"})


@cache
def _load_unit_registry() -> Any:
    import pint

    return pint.UnitRegistry()


def _convert_measurement(measurement: _Measurement, thresholds: Sequence[_Measurement]) -> str | None:
    """The text of `measurement` in the unit of `thresholds`, or None if no conversion is needed or safe."""
    if len({threshold.match["unit"] for threshold in thresholds}) != 1:
        return None
    target = thresholds[0]
    if target.match["unit"] == measurement.match["unit"]:
        return None
    value = _load_unit_registry().convert(measurement.value, measurement.unit, target.unit)
    is_exact = (measurement.unit in _CALENDAR_UNITS) == (target.unit in _CALENDAR_UNITS)
    tolerance = 0 if is_exact else CALENDAR_TOLERANCE
    if any(abs(value - threshold.value) < tolerance * threshold.value for threshold in thresholds):
        return None
    spelling = target.match.string[target.match.start("unit") :].split()[0].rstrip(".,;")
    return f"{_format_number(value)} {spelling}"
