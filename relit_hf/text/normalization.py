"""Meaning-preserving rewrites of the pretrained adapter's input: markup, case, synonyms of operators, and lists.

After `strip_markup`, each sentence maps to exactly one sentence, so sentence indices still refer to the user's text.
"""

import html
import re
from functools import lru_cache

from .english import FUNCTION_WORDS, get_lemmas, is_function_word
from .lists import find_list_stop, is_title, rewrite_list
from .quantities import convert_units, normalize_numbers
from .rewording import resolve_both, resolve_ellipsis, reword_sentence
from .sentences import split_sentences

_MARKUP_REWRITES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in {
        r"</?(?:b|i|u|em|strong|mark|span|code|font|small|a)(?: [^<>]{0,200})?>": "",
        r"\s{0,40}<li(?: [^<>]{0,200})?>": "\n- ",
        r"<br ?/?>": "\n",
        r"</li>|<[ou]l(?: [^<>]{0,200})?>": "",
        r"</?(?:p|div|h[1-6]|[ou]l|blockquote|body|html)(?: [^<>]{0,200})?>": "\n\n",
    }.items()
]
_EMPHASIS = re.compile(r"(?<![\w*])(\*{1,3}|_{1,3}|`)(?=[^\s*])([^\n]{1,400}?)(?<=[^\s*])\1(?![\w*])")
_WORD = re.compile(r"[^\W\d_]+(?:['\u2019][^\W\d_]+)?")
_ARTICLES = frozenset("a an the every each any no all".split())
_NAMES_AND_AUXILIARIES = frozenset({"Will", "May", "Can", "Do", "So", "An"})


def strip_markup(text: str) -> str:
    """Remove HTML formatting and Markdown emphasis. Strikethrough changes the meaning, so it stays."""
    for pattern, replacement in _MARKUP_REWRITES if "<" in text else ():
        text = pattern.sub(replacement, text)
    for _ in range(2):  # emphasis can be nested
        text = _EMPHASIS.sub(r"\2", text)
    return re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), text).replace("\xa0", " ").strip()


def normalize_question(question: str) -> str:
    """The result is independent of the context, because a question is tokenized once for all contexts."""
    return _normalize_sentence(" ".join(strip_markup(question).split()))


@lru_cache(maxsize=16)
def normalize_context(context: str) -> str:
    """The sentences of `context` in normalized form, each as a paragraph."""
    context = strip_markup(context)
    spans = split_sentences(context)
    sentences = [_normalize_sentence(" ".join(context[span.start : span.stop].split())) for span in spans]
    for index in range(1, len(sentences)):
        sentences[index] = resolve_both(sentences[index], sentences[max(0, index - 2) : index])
        sentences[index] = resolve_ellipsis(sentences[index], sentences[index - 1])
    for index, lead_in in enumerate(list(sentences)):
        if lead_in.endswith(":") and sentences[index] == lead_in and not is_title(lead_in.rstrip(" :")):
            stop = find_list_stop(context, spans, index)
            sentences[index:stop] = rewrite_list(lead_in.rstrip(" :"), sentences[index + 1 : stop])
    return "\n\n".join(convert_units(sentences))


@lru_cache(maxsize=2**12)
def _normalize_sentence(sentence: str) -> str:
    return normalize_numbers(reword_sentence(_normalize_case(sentence)))


def _normalize_case(sentence: str) -> str:
    """Lowercase emphasized words. In a sentence of uniform case, capitalize the words that must be names."""
    words = _WORD.findall(sentence)
    is_title_case = all(word[0].isupper() for word in words) and any(map(is_function_word, words[1:]))
    is_uniform = sentence.islower() or sentence.isupper() or is_title_case
    previous_word = ""

    def recase_word(match: re.Match[str]) -> str:
        nonlocal previous_word
        word, lowercase = match[0], match[0].lower()
        stem = re.split("['\u2019]", lowercase)[0]
        is_common = is_function_word(lowercase) or stem in FUNCTION_WORDS or bool(get_lemmas(stem))
        if len(word) == 1:
            is_article = lowercase == "a" and (is_uniform or is_function_word(previous_word or "?"))
            word = "a" if is_article and match.end() < len(sentence.rstrip(".?")) else "I" if word == "i" else word
        elif is_uniform:
            is_name = not is_common and previous_word not in _ARTICLES and not stem.endswith(("s", "nt"))
            word = lowercase.capitalize() if is_name and len(stem) > 2 else lowercase
        elif word.isupper() and word not in ("IT", "US", "AM"):
            word = lowercase if is_common else word.capitalize() if len(word) > 4 else word
        elif is_function_word(word) and word not in _NAMES_AND_AUXILIARIES and not word.isupper():
            word = lowercase
        previous_word = lowercase
        return word[0].upper() + word[1:] if match.start() == 0 else word

    return _WORD.sub(recase_word, sentence)
