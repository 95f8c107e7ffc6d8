"""Join a list to its lead-in, so that each item becomes a complete sentence."""

import re
from collections.abc import Sequence

from .english import is_function_word
from .rewording import lowercase_initial
from .sentences import Sentence

MAX_LIST_ITEMS = 8  # each item of a conjunctive list repeats the whole rule
MAX_TITLE_LENGTH = 8  # words
MAX_LEAD_IN_LENGTH = 200  # characters of a lead-in that are repeated before each item
# A heading or lead-in that consists of these words does not restrict the sentences below it.
NEUTRAL_HEADING_WORDS = frozenset(
    """
    the our a and here are is what we know known following these as follows apply applies please read carefully thank
    you rule rules fact facts note notes policy policies guidelines background section terms conditions context
    premises information details summary overview general case situation scenario notice reminder important
    regulations procedure procedures guide handbook
    """.split()
)
_TITLE_FUNCTION_WORDS = frozenset("the our and of for in on at &".split())
_CONDITION_LEAD_IN = re.compile(
    r"(?P<stem>.*\b(?:if|when|provided that|as long as))"
    r"(?: (?:they|you|it) (?:meets?|satisf(?:y|ies)))?"
    r" (?P<quantifier>all|both|any|one|either|at least one) of (?:the following|these)(?: conditions| criteria)?"
    r"(?: (?:apply|applies|holds?|(?:is|are) (?:true|met)))?"
)
_OPEN_LEAD_IN = re.compile(
    r".*\b(?:if|when|provided that|as long as|who|they|you|it|is|are|be|has|have|to|must|can|may|cannot|not|can't)"
)
_SUBORDINATOR = re.compile(r"^(?:To|In order to)\b|\b(?:[Ii]f|[Ww]hen|provided|as long as|who|that|[Oo]nly|unless)\b")
_ITEM = re.compile(r"(?P<text>.*?)[,;.]?(?: (?P<connector>and|or))?[,;.]?", re.DOTALL)


def find_list_stop(context: str, spans: Sequence[Sentence], lead_in_index: int) -> int:
    """The index after the last sentence that the lead-in governs: its marked items, or else its paragraph."""
    has_markers = None
    for index in range(lead_in_index + 1, len(spans)):
        gap = context[spans[index - 1].stop : spans[index].start]
        has_marker = bool(gap.strip()) and "#" not in gap
        if has_markers is None:
            has_markers = has_marker
        elif not has_marker and gap.count("\n") > (0 if has_markers else 1):
            return index
    return len(spans)


def rewrite_list(lead_in: str, items: Sequence[str]) -> list[str]:
    """One sentence for the lead-in and one for each item. An unsupported lead-in prefixes each item, with a colon."""
    if not items:
        return [f"{lead_in}:", *items]
    matches = [match for item in items if (match := _ITEM.fullmatch(item))]
    phrases = [lowercase_initial(match["text"]) for match in matches]
    connectors = {match["connector"] for match in matches if match["connector"]}
    stem = lead_in
    if condition := _CONDITION_LEAD_IN.fullmatch(lead_in):
        stem = condition["stem"]
        connectors.add("and" if condition["quantifier"] in ("all", "both") else "or")
    is_flat = len(items) <= MAX_LIST_ITEMS and not any(re.search(r"[:,]|\b(?:and|or)\b", text) for text in phrases)
    if not _OPEN_LEAD_IN.fullmatch(stem) or len(connectors) > 1 or not is_flat:
        prefix = lead_in[-MAX_LEAD_IN_LENGTH:]
        return [f"{prefix}: {item}" for item in (items[0], *items)]
    if not _SUBORDINATOR.search(stem) and "or" not in connectors:  # the lead-in distributes over its items
        return [f"{stem} {phrase}." for phrase in (phrases[0], *phrases)]
    connector = connectors.pop() if connectors else "and"
    return [f"{stem} {f' {connector} '.join(phrases)}."] * (len(items) + 1)


def is_title(lead_in: str) -> bool:
    """Whether `lead_in` is neutral or a bare noun phrase, as opposed to the start of a sentence."""
    words = lead_in.lower().split()
    if NEUTRAL_HEADING_WORDS.issuperset(words) and words[-1:] not in (["is"], ["are"]):
        return True
    if words[:2] == ["how", "we"] and len(words) <= MAX_TITLE_LENGTH:
        return True
    function_words = set(filter(is_function_word, words))
    if not words or words[-1] in function_words or not function_words <= _TITLE_FUNCTION_WORDS:
        return False
    is_verb_last = len(words) > 1 and not function_words and re.search("(?:ed|[^s]s)$", words[-1])
    return not is_verb_last or words[-1] in NEUTRAL_HEADING_WORDS
