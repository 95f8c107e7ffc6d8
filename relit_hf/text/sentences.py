"""Sentence segmentation, for an adapter that reads its context one sentence at a time.

Existing segmenters treat every "B." as an initial, so they cannot split "A is above B. C is left of D.", and most
end a sentence at every line break. These rules use the layout, the punctuation and short lists of English words.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

# The Chinese, Japanese, Devanagari, Arabic and Urdu marks. Unlike ".!?", they only ever end a sentence.
UNAMBIGUOUS_END_MARKS = "\u3002\uff01\uff1f\u0964\u061f\u06d4"
CLOSING_MARKS = "\"'\u201d\u2019\u00bb\u300d\u300f)\\]*"
END_MARK = re.compile(rf"[.!?\u2026{UNAMBIGUOUS_END_MARKS}]+[{CLOSING_MARKS}]*")
ENDS_WITH_MARK = re.compile(rf"{END_MARK.pattern}\Z")
LIST_MARKER = re.compile(
    r"(?:(?P<bullet>[-*+\u2013\u2014\u2022\u00b7\u25aa\u25cf\u25e6]|#{1,6})"
    r"|\(?(?P<number>\d{1,3}(?:\.\d{1,2})*|[a-z]|[ivx]{2,4}|[A-Z](?=\)))[.)])[ \t]+(?=\S)"
)
NEXT_WORD = re.compile(r"\s*[^\w\s]*(\w*)(\.?)")
SINGLE_LETTER = re.compile(r"(?<!\S)[B-HJ-Z](?:[ ,;?\n]|\.?\s*\Z)")
MIN_WRAP_WIDTH = 30  # shorter lines count as wrapped only if one of them continues in lowercase


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


NON_FINAL_ABBREVIATIONS = _split_words(
    "Mr Mrs Ms Mx Dr Prof Rev Fr Sr St Mt Capt Lt Sgt Col Gen Sen Hon e.g i.e E.g I.e vs cf approx"
)
NUMBER_ABBREVIATIONS = _split_words(
    "no nos fig art sec ch vol p pp ref ca jan feb mar apr jun jul aug sep sept oct nov dec"
)
ABBREVIATIONS = _split_words("etc inc ltd co corp jr dept est al ave rd incl excl hrs yrs lbs oz ft")
# A capital letter after one of these is a name, as in "plan B", and not an initial.
LETTER_LABEL_NOUNS = _split_words(
    "agent block category class grade group level object option plan room team type vitamin zone"
)
SENTENCE_STARTERS = _split_words(
    "A All An Any Anyone Each Every Everyone Everything He However I If It No Nobody She Some Someone Something That "
    "The There These They This Those Unless We When Whenever Whoever You"
)
# A line that ends in one of these continues on the next line.
CONNECTIVES = _split_words("a an and are as at but by for from if is of or than that the then to unless when with")


@dataclass(frozen=True, slots=True)
class Sentence:
    """`text[start:stop]`, which excludes a list marker and the whitespace around the sentence."""

    start: int
    stop: int
    has_end_mark: bool


def split_sentences(text: str) -> list[Sentence]:
    """The sentences of `text`, in order. A heading or a list item is a sentence even without a period."""
    letters_are_names = bool(SINGLE_LETTER.search(text))
    sentences = []
    for start, stop in _iter_paragraphs(text):
        is_list = bool(LIST_MARKER.match(text, start, stop)) or ": 1. " in text[start:stop]
        while start < stop:
            if is_list and (marker := LIST_MARKER.match(text, start, stop)):
                start = marker.end()
            end_offsets = (
                mark.end()
                for mark in END_MARK.finditer(text, start, stop)
                if mark.end() == stop or _ends_sentence(text, start, mark, letters_are_names)
            )
            end = next(end_offsets, None)
            sentences.append(Sentence(start, end or stop, end is not None))
            start = end or stop
            while start < stop and text[start].isspace():
                start += 1
    return sentences


def normalize_layout(text: str, keep_line_breaks: bool = False) -> str:
    """The same sentences as running text: single spaces, no list markers, and a period after each heading or item.

    With `keep_line_breaks`, the text is changed only if a line break stands inside a sentence.
    """
    sentences = split_sentences(text)
    if keep_line_breaks and not any("\n" in text[span.start : span.stop] for span in sentences):
        return text
    is_running_text = all(span.has_end_mark for span in sentences[:-1])
    parts = []
    for sentence in sentences:
        words = " ".join(text[sentence.start : sentence.stop].split())
        parts.append(words if sentence.has_end_mark or is_running_text else words.rstrip(",;:") + ".")
    # Scripts without spaces between sentences get none.
    joined = "".join(part if part[-1] in UNAMBIGUOUS_END_MARKS[:3] else part + " " for part in parts).rstrip()
    if joined == text or len(split_sentences(joined)) == len(parts):
        return joined
    return "\n\n".join(parts)  # a space after "Acme Inc." or "J." would hide the end of a sentence


def _ends_sentence(text: str, start: int, mark: re.Match[str], letters_are_names: bool) -> bool:
    """Whether `mark` ends the sentence that begins at `start`."""
    if any(character in UNAMBIGUOUS_END_MARKS for character in mark[0]):
        return True
    *_, previous_word, word = ["", "", *text[max(start, mark.start() - 40) : mark.start()].split()]
    word = word.lstrip("\"'\u201c\u2018([")
    following = NEXT_WORD.match(text, mark.end())
    assert following is not None
    next_word, next_has_period = following.groups()
    if not text[mark.end()].isspace():  # "1.5" and "example.com" continue, but "red.Ann" only lacks its space
        return word.isalpha() and word.islower() and len(word) > 1 and next_word.istitle() and next_word[0].isalpha()
    if mark[0] != ".":  # '"Why?" he asked' and "well... maybe" continue
        return mark[0] in ("!", "?") or not next_word[:1].islower()
    if word in NON_FINAL_ABBREVIATIONS or (word.lower() in NUMBER_ABBREVIATIONS and next_word[:1].isdigit()):
        return False
    if word == "1" and previous_word.endswith(":"):  # a list begins inside the line
        return False
    if len(word) == 1 and word.isupper():
        if (
            not previous_word
            or previous_word in SENTENCE_STARTERS
            or previous_word.rstrip(".") in NON_FINAL_ABBREVIATIONS
            or re.fullmatch(r"\w\.", previous_word)
        ):
            return False
        if len(next_word) == 1 and next_has_period:
            return False
        is_name = letters_are_names or previous_word.lower() in LETTER_LABEL_NOUNS
        return is_name or next_word in SENTENCE_STARTERS or not (next_word.istitle() and len(next_word) > 1)
    if re.fullmatch(r"(?:[A-Z]\.)+[A-Z]", word):  # "the U.S. Army"
        return next_word in SENTENCE_STARTERS
    if word.lower() in ABBREVIATIONS or re.fullmatch(r"(?:[^\W\d]{1,2}\.)+[^\W\d]", word):
        return next_word[:1].isupper()
    return True


def _iter_paragraphs(text: str) -> Iterator[tuple[int, int]]:
    """The start and stop of each paragraph, heading and list item. No sentence runs from one into the next."""
    lines = list(re.finditer(r"\S(?:[^\n]*\S)?", text))
    if not lines:
        return
    item_indices = _find_list_items([line[0] for line in lines])
    has_end_marks = bool(END_MARK.search(text))
    width = max(len(line[0]) for line in lines)
    is_wrapped = has_end_marks and (width >= MIN_WRAP_WIDTH or any(line[0][0].islower() for line in lines[1:]))
    start = lines[0].start()
    for index, (line, next_line) in enumerate(pairwise(lines), 1):
        if index in item_indices or line[0][0] == "#" or text.count("\n", line.end(), next_line.start()) > 1:
            is_continued = False
        elif ENDS_WITH_MARK.search(line[0][-8:]):
            is_continued = True  # the mark decides, as it would on one line
        elif next_line[0][0].islower():
            is_continued = has_end_marks or not text[start].islower()  # notes in lower case have a line for each fact
        else:
            is_continued = _is_continued(line[0], next_line[0], width if is_wrapped else None)
        if not is_continued:
            yield start, line.end()
            start = next_line.start()
    yield start, lines[-1].end()


def _is_continued(line: str, next_line: str, width: int | None) -> bool:
    """Whether a line without an end mark continues on `next_line`, which begins with a capital or a digit."""
    words, next_word = line.split(), next_line.split()[0]
    if words[-1] in CONNECTIVES or line.endswith(","):
        return True
    if width is None or next_word in SENTENCE_STARTERS - {"A", "I"} or line.endswith(":"):
        return False
    is_heading = all(word[0].isupper() or word in CONNECTIVES for word in words) and not END_MARK.search(line)
    return len(line) + 1 + len(next_word) > width and not is_heading  # the next word did not fit


def _find_list_items(lines: list[str]) -> set[int]:
    """The indices of the lines that begin a list item. A wrapped line may begin with "12." or a dash by chance."""
    markers = {index: marker for index, line in enumerate(lines) if (marker := LIST_MARKER.match(line))}
    item_indices = {
        index for index in markers if not index or re.search(rf"[.!?:;][{CLOSING_MARKS}]*\Z", lines[index - 1])
    }
    for (index, marker), (next_index, next_marker) in pairwise(markers.items()):
        starts_numbering = marker["number"] in ("1", "a", "A", "i") and next_marker["number"] in ("2", "b", "B", "ii")
        if starts_numbering or (marker["bullet"] and next_marker["bullet"]):
            item_indices |= {index, next_index}
        elif index in item_indices and _is_successor(marker["number"], next_marker["number"]):
            item_indices.add(next_index)
    return item_indices | {
        index for index, marker in markers.items() if (marker["bullet"] or "-") not in "-+\u2013\u2014"
    }


def _is_successor(label: str | None, next_label: str | None) -> bool:
    """Whether `next_label` may follow `label` in a numbered list."""
    if not (label and next_label and label.isdigit() and next_label.isdigit()):
        return True
    return int(next_label) in (1, int(label) + 1)
