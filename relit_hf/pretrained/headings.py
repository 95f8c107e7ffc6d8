"""Recognize headings, and the labels before a colon that only name a topic."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ..text.lists import NEUTRAL_HEADING_WORDS, is_title
from .grammar import lexicon
from .grammar.parser import parse_statement
from .grammar.scope import Statement
from .grammar.tokens import Tokens, tokenize_sentence
from .terms import get_terms

MAX_HEADING_LENGTH = 6
_INSTITUTION = "company|firm|office|store|shop|school|university|college|hospital|clinic|gym|club|library|hotel"
_SETTING = rf"(?P<setting>(?:the )?[A-Z][\w'&]*(?: [A-Z&][\w']*){{0,3}}|(?:our|this|the) (?:{_INSTITUTION}))"
_FRONTED_SETTING = re.compile(rf"At {_SETTING}, (?P<text>.+)")
_TITLE_SETTING = re.compile(rf"(?P<text>.+) at {_SETTING}:?")
_LOCATION = re.compile(
    rf"\b(?:[Aa]t (?:our|this|another|the (?:{_INSTITUTION}))\b"
    r"|(?:[Aa]t|works for|member of|employee (?:in|of)) (?:the )?[A-Z])"
)
SCOPE_PREPOSITIONS = frozenset("for at on during before after from under outside without".split())


@lru_cache(maxsize=2**12)
def is_neutral(tokens: Tokens) -> bool:
    words = [token.lower() for token in tokens if token[0].isalpha()]
    return bool(tokens) and NEUTRAL_HEADING_WORDS.issuperset(words)


def is_heading(tokens: Tokens, statement: Statement | None) -> bool:
    """Whether `tokens` are a short phrase without operators. Some, such as "old rules", also parse as a clause."""
    if is_question_heading(tokens):
        return len(tokens) <= MAX_HEADING_LENGTH + 2 and lexicon.OPERATORS.isdisjoint(tokens[2:])
    word_count = sum(token not in ("(", ")") for token in tokens)
    if not 0 < word_count <= MAX_HEADING_LENGTH or not lexicon.OPERATORS.isdisjoint(tokens):
        return False
    if not lexicon.SUBJECT_PRONOUNS.isdisjoint(tokens) or not {":", "this", "that", "?"}.isdisjoint(tokens):
        return False
    return statement is None or tokens[-1] in ("rules", "notes", "terms", "conditions")


def is_question_heading(tokens: Tokens) -> bool:
    return tokens[:2] in (("who", "can"), ("who", "may"), ("how", "to"), ("how", "we"))


def is_document_title(sentence: str) -> bool:
    """Whether the first `sentence` is a title with a subtitle, as in "Dental clinic: deposits and refunds"."""
    title, _, subtitle = sentence.partition(": ")
    is_list_item = subtitle[:1].isupper()  # normalization prefixes each item with its lead-in
    return not is_list_item and all(
        is_heading(tokens := tokenize_sentence(part), parse_statement(part)) and lexicon.DETERMINERS.isdisjoint(tokens)
        for part in (title, subtitle)
    )


def is_qualifier(word: str) -> bool:
    is_defeater = lexicon.is_defeater(word) and not lexicon.is_gerund(word)  # "Cancelling a booking" is a topic
    return not lexicon.HEADING_QUALIFIERS.isdisjoint((word, lexicon.singularize(word))) or is_defeater or word[0] == "#"


def strip_setting(sentences: Sequence[str]) -> list[str]:
    """Remove the institution that the text is about: "At Acme, staff ..." or the title "Study leave at Acme".

    It must stand in the first or second sentence, and no other sentence may name an institution.
    """
    indices = [index for index, sentence in enumerate(sentences) if _LOCATION.search(sentence)]
    if len(indices) != 1 or indices[0] > 1:
        return list(sentences)
    sentence = sentences[indices[0]]
    match = _FRONTED_SETTING.fullmatch(sentence)
    if not match and indices == [0] and (match := _TITLE_SETTING.fullmatch(sentence)):
        match = (
            match if is_heading(tokenize_sentence(match["text"]), None) and parse_statement(sentence) is None else None
        )
    if not match or any(map(is_qualifier, tokenize_sentence(match["setting"].lower()))):
        return list(sentences)
    return [match["text"] if text is sentence else text for text in sentences]


def strip_topic(sentence: str) -> str:
    """Remove a label that only names the topic, as in "Parental leave: parents get 12 weeks of leave"."""
    label, _, body = sentence.partition(": ")
    if body and lexicon.FACT_LABEL_WORDS.issuperset(map(lexicon.singularize, tokenize_sentence(label.lower()))):
        statement = parse_statement(body)
        if statement and statement.entities:
            return body
    words = tokenize_sentence(label.lower()) if body and is_title(label) else ()
    if not is_heading(words, None) or any(map(is_qualifier, words)) or not SCOPE_PREPOSITIONS.isdisjoint(words):
        return sentence
    if any(map(lexicon.is_person_noun, words)):
        return sentence
    is_topic = not lexicon.is_plural(words[-1]) and get_terms(words[-1:]) <= get_terms(tokenize_sentence(body))
    return body if is_topic or words[-1] in NEUTRAL_HEADING_WORDS else sentence
