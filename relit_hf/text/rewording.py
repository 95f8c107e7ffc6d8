"""Reword a construction as a plainer one with the same meaning, for the pretrained adapter and its verifier."""

import re
from collections.abc import Sequence

from .english import get_lemmas, is_function_word

MAX_REWORDED_LENGTH = 1000  # characters; some patterns take quadratic time, and the verifier parses no longer sentence
_PROHIBITION = re.compile(r"\b(is|are|am) (?:strictly )?(?:prohibited|forbidden|barred|banned) from (\w+ing)\b")
_RECIPIENT = r" (?P<only>only )?to (?P<recipient>(?:[\w-]+ ){1,3}(?:who|with|whose) [^,;]+?)\.?"
_PASSIVE_DATIVE = re.compile(
    r"(?P<object>(?!No |Only )[\w -]{1,40}?) (?:is|are) (?P<early_only>only )?"
    rf"(?P<verb>given|issued|paid|offered|granted|awarded){_RECIPIENT}"
)
_ACTIVE_DATIVE = re.compile(rf"We (?P<early_only>only )?give (?P<object>[\w -]{{1,40}}?){_RECIPIENT}")
_FIRST_PERSON_RULE = re.compile(
    r"We (?:will )?(?P<negation>do not |don't |not |never )?(?P<verb>[a-z]+) "
    r"(?P<object>(?:(?P<singular>any|every|each) (?:[a-z-]+ ){0,2}?[a-z-]+|(?:all )?(?:[a-z-]+ ){0,2}?[a-z-]+s)"
    r"(?: (?:that|which|who) [^,;]+?)?)(?P<condition>,? (?:only if|if|unless|when|provided) .+?)?\."
)
_NON_PASSIVE_VERBS = frozenset("give offer charge owe send show tell grant think believe hope ask expect".split())
_BOTH = re.compile(r"(?:Both(?: of them)? (are|have)|They (are|have) both) (.+)")
_ELLIPSES = [
    re.compile(r"(?P<subject>[\w -]+?) (?P<verb>is|are|can|may|must),? too\."),
    re.compile(r"So (?P<verb>is|are|can|may|must) (?P<subject>(?:[\w $-]|,(?=\d))+)\."),
    re.compile(
        r"(?P<subject>(?:However, |Exception: )?[\w -]+?) (?P<verb>(?:is|are|may|must) not|isn't|aren't|cannot|can't)\."
    ),
]
_SIMPLE_CLAUSE = re.compile(r"(?!No)[\w-]+(?: [a-z-]+)*? (?P<verb>is|are|can|may|must) (?P<predicate>[\w -]+)\.")
_CLAUSE_OPERATORS = re.compile(r"\b(?:is|are|can|may|must|not|never|only|if|when|once|unless|and|or|but|that)\b", re.I)
_NAMED_SUBJECT = re.compile(r"((?:[A-Z]\w+ ){1,2})(?:is|was|has|\w+ed) (?!.*\b(?:an?|two|2|and)\b)")
_NAME = r"(?:(?:Mr|Mrs|Ms|Dr)\.? )?[A-Z][a-z]+(?: [A-Z][a-z]+)?"
_POSSESSED_SUBJECT = re.compile(rf"{_NAME}['\u2019]s ((?:[a-z-]+ ){{1,2}}?)(?:is|was|has|will) [^'\u2019]+")
_BARE_POSSESSIVE = re.compile(rf"(?!(?:It|He|She|That|There|Who|What)\b)({_NAME}['\u2019]s) ((?:is|was|has|will) .+)")
_NAMED_PAIR = re.compile(rf"({_NAME} and {_NAME}) are [a-z-]+\.")
_DESCRIPTION_FIRST = re.compile(
    rf"(?P<determiner>His|Her|Their|Our|My|The|{_NAME}['\u2019]s) "
    rf"(?:(?P<nouns>(?:[a-z-]+ ){{0,2}}[a-z-]+), (?={_NAME},)|(?P<noun>[a-z-]+) )"
    rf"(?P<name>{_NAME})(?:,|(?= (?:is|was|has|does|can|[a-z]+(?:s|ed))\b))(?P<remainder> (?!and |or ).+)"
)
_CONNECTIVE = "meanwhile|unfortunately|on the other hand|by contrast|in contrast|likewise|similarly"
_OPENING_CONNECTIVE = re.compile(rf"(?:{_CONNECTIVE}), (.+)", re.IGNORECASE)
_SECOND_CLAUSE = re.compile(r"\b(?:if|when|unless|except|but|only|until)\b")
_AVAILABILITY = re.compile(
    r"(?P<object>(?!No |Only |It |This )[\w -]{1,40}?) (?:is|are) (?P<negation>not )?"
    r"(?P<predicate>(?:only )?(?:open|available) (?:only )?to|reserved for|restricted to"
    r"|only for|for(?=.* only\.)) "
    r"(?P<group>(?:[a-z-]+ ){0,3}?(?:[a-z]+s|staff|children|people)\b[^,;]*?"
    rf"|{_NAME})(?P<only> only)?\."
)
_CATAPHORIC_CONDITION = re.compile(
    r"(?P<condition>(?:If|Provided(?: that)?|As long as|Unless|When|Once) (?:they|their) [^,]+), "
    r"(?P<conclusion>(?:[a-z-]+ ){0,2}(?:[a-z]+s|staff) [^,]+)\."
)
_OPERATOR_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\b(ca|do|does|did|is|are|was|were|has|have|must|need|should)nt\b": r"\1n't",
        r"\b(is|are|am|can|may|must) no longer\b(?! than)": r"\1 not",
        r"\b(is|are|am) (not )?authori[sz]ed to\b": r"\1 \2allowed to",
        r"\b(is|are|am) prohibited to\b": r"\1 not allowed to",
        r"\bshall not\b": "must not",
        r"(?<=[a-z]), aged? (?=\d+\.?$)": " aged ",
        r"\b(is an? [a-z -]{1,40}), aged? (\d+),(?= who | and )": r"\1 aged \2",
        r"^((?:In order t|T)o [^,]+) (?=you (?:must|need|have to) )": r"\1, ",
        rf", (?:{_CONNECTIVE}),": "",
        r"(?<=[a-z]) #(?=\d)": " ",
        rf"^({_NAME}) \((an? [\w -]+)\) ": r"\1, \2, ",
        r"^(?:No one|Nobody) (?:but|other than) (?=[a-z -]+s (?:can|may) )": "Only ",
        rf"^(?:Is|Are) ([\w -]+?) (?:open|available) to ({_NAME})\?$": r"Can \2 access \1?",
        r" (?:at all|at the moment|right now)(?=[.?]$)": "",
        r"(?<=[a-z]), even (?:if|when) (?:they|you|it)\b(?:(?!\b(?:but|unless|except)\b)[\w '\u2019-])+(?=\.$)": "",
        r"(\bis|,) one of our (?=(?:[a-z-]+ )?[a-z]+s[,.])": r"\1 a ",
        r"^Under-(?=\d+s )(\d+)s": r"People under \1",
        r"^Over-(?=\d+s )(\d+)s": r"People over \1",
        r"\b(is|are) (?:non-?(?=\w+ble\b)|in(?=eligible))": r"\1 not ",
        r"\bwith no(?= [a-z])(?! (?:more|less|fewer)\b)": "without",
        r"\bonly (?:after|once) (they|you|it)\b": r"only if \1",
        r"\b(can|may|will|is|are) only (?!if|when)([^,\d]+?) (?:if|when|once)\b": r"\1 \2 only if",
        r"^Neither ([a-z -]+s) nor ([a-z -]+?s) ": r"No \1 or \2 ",
        r"^You need (an? [^,]+?) to (?!the |an? )([^,]+?)\.$": r"To \2, you must have \1.",
        rf"^({_NAME}(?:, [\w ]+)?), (?:also (an?)|(an)other(?= [aeiou])|(a)nother) ": r"\1, \2\3\4 ",
        r"\b(?:she or he|he or she|he/she|she/he|s/he)\b": "he or she",
        r"\b(is|am|is not|isn't|is also) on (?:the|our) ((?:\w+ )?staff)\b"
        r"(?! [a-z]+(?<!and)(?<!but)\b)": r"\1 a member of \2",
        r"\b(is|am) an? (\w+)-year-old ([a-z -]+?)(?=[.,]| and | who )": r"\1 \2 years old and \1 a \3",
        r"^([A-Z][\w ]{1,30}), (?:aged )?(\d\d?), (?=is |has |lives |works )": r"\1 is \2 years old and ",
        r", (?:regardless of|irrespective of|whatever|no matter) (?:\w+ ){0,3}\w+(?=\.?$)": "",
    }.items()
]


def reword_sentence(sentence: str) -> str:
    """Apply the rewrites that need no other sentence."""
    if len(sentence) > MAX_REWORDED_LENGTH:
        return sentence
    if match := _OPENING_CONNECTIVE.fullmatch(sentence):
        sentence = _capitalize_initial(match[1])
    if match := re.fullmatch(r"([\w -]+), however,( .+)", sentence):
        sentence = f"However, {lowercase_initial(match[1])}{match[2]}"
    if (match := _CATAPHORIC_CONDITION.fullmatch(sentence)) and not _SECOND_CLAUSE.search(match["conclusion"]):
        sentence = f"{_capitalize_initial(match['conclusion'])} {lowercase_initial(match['condition'])}."
    sentence = _PROHIBITION.sub(_rewrite_prohibition, _move_name_first(sentence))
    for pattern, replacement in _OPERATOR_REWRITES:
        sentence = pattern.sub(replacement, sentence)
    return _rewrite_as_passive(_rewrite_dative(_rewrite_availability(sentence)))


def _rewrite_prohibition(match: re.Match[str]) -> str:
    verb = get_lemmas(match[2]).get("VERB")
    return f"{match[1]} not allowed to {verb}" if verb else match[0]


def _move_name_first(sentence: str) -> str:
    """Rewrite "Her father, Neil, swims" and "Her father Neil swims" as "Neil, her father, swims"."""
    if not (match := _DESCRIPTION_FIRST.fullmatch(sentence)):
        return sentence
    description = match["nouns"] or match["noun"]
    # "The Spanish course" and "the film Jaws" are names as a whole.
    is_name_part = match["noun"] and (match["determiner"] == "The" or "ADJ" in get_lemmas(description))
    if is_name_part or any(map(is_function_word, description.split())):
        return sentence
    determiner = match["determiner"].lower() if is_function_word(match["determiner"]) else match["determiner"]
    return f"{match['name']}, {determiner} {description},{match['remainder']}"


def _rewrite_dative(sentence: str) -> str:
    """Make the recipient the subject: "keys are issued to staff who drive" as "staff who drive are issued keys"."""
    match = _PASSIVE_DATIVE.fullmatch(sentence) or _ACTIVE_DATIVE.fullmatch(sentence)
    if not match or re.search(r"\b(?:if|when|unless|except|but|who|that)\b", re.sub("who", "", sentence, count=1)):
        return sentence
    is_singular = match["recipient"].startswith(("any", "every", "each ", "a ", "an "))
    verbs = (f"are {match['verb']}", f"is {match['verb']}") if match.re is _PASSIVE_DATIVE else ("get", "gets")
    subject = "only " * bool(match["only"] or match["early_only"]) + match["recipient"]
    return f"{_capitalize_initial(subject)} {verbs[is_singular]} {lowercase_initial(match['object'])}."


def _rewrite_availability(sentence: str) -> str:
    """Make the group the subject: "the gym is reserved for members" as "only members can access the gym"."""
    match = _AVAILABILITY.fullmatch(sentence)
    if not match or _CLAUSE_OPERATORS.search(match["object"]) or _SECOND_CLAUSE.search(match["group"]):
        return sentence
    is_exclusive = bool(match["only"]) or match["predicate"] not in ("open to", "available to")
    if is_exclusive and match["negation"]:
        return sentence
    subject, verb = "only " * is_exclusive + match["group"], "cannot" if match["negation"] else "can"
    return f"{_capitalize_initial(subject)} {verb} access {lowercase_initial(match['object'])}."


def _rewrite_as_passive(sentence: str) -> str:
    """Make the object the subject: "we refund orders that are late" as "orders that are late are refunded"."""
    match = _FIRST_PERSON_RULE.fullmatch(sentence)
    if not match or match["verb"] in _NON_PASSIVE_VERBS or not (participle := _inflect_participle(match["verb"])):
        return sentence
    nouns = re.split(" (?:that|which|who) ", match["object"])[0].split()
    if any(map(is_function_word, nouns[nouns[0] in ("any", "every", "each", "all") :])):
        return sentence
    is_plural = get_lemmas(nouns[-1]).get("NOUN", nouns[-1]) != nouns[-1]
    if not is_plural and not match["singular"]:
        return sentence
    copula = ("are" if is_plural else "is") + " not" * bool(match["negation"])
    return f"{_capitalize_initial(match['object'])} {copula} {participle}{match['condition'] or ''}."


def _inflect_participle(verb: str) -> str | None:
    """The past participle of a regular `verb`. LemmInflect's inflection table takes too long to load."""
    candidates = (f"{verb}ed", f"{verb}d", f"{verb}{verb[-1]}ed", f"{verb[:-1]}ied")
    return next((word for word in candidates if get_lemmas(word).get("VERB") == verb), None)


def resolve_ellipsis(sentence: str, previous: str) -> str:
    """Repeat the predicate of a simple `previous` sentence in "So can guests." and in "Guests cannot.".

    Repeat its possessed noun in "Bo's is late."
    """
    if (possessive := _BARE_POSSESSIVE.fullmatch(sentence)) and (subject := _POSSESSED_SUBJECT.fullmatch(previous)):
        return f"{possessive[1]} {subject[1]}{possessive[2]}"
    match = next(filter(None, (pattern.fullmatch(sentence) for pattern in _ELLIPSES)), None)
    antecedent = match and _SIMPLE_CLAUSE.fullmatch(previous)
    if not match or not antecedent or len(_CLAUSE_OPERATORS.findall(previous)) > 1:
        return sentence
    if match["verb"].startswith(("is", "are")) != (antecedent["verb"] in ("is", "are")):
        return sentence
    return f"{_capitalize_initial(match['subject'])} {match['verb']} {antecedent['predicate']}."


def resolve_both(sentence: str, preceding: Sequence[str]) -> str:
    """Replace the subject "both" or "they" with the two names that begin the `preceding` sentences."""
    pair = _NAMED_PAIR.fullmatch(preceding[-1])
    if pair and (pronoun := re.match("(?:They(?: both)?|Both(?: of them)?) (?=are |have )", sentence)):
        return f"{pair[1]} {sentence[pronoun.end() :]}"
    if not (match := _BOTH.fullmatch(sentence)):
        return sentence
    names = [subject[1].strip() for text in preceding if (subject := _NAMED_SUBJECT.match(text))]
    if len(set(names)) < 2 or any(is_function_word(name.split()[0]) for name in names):
        return sentence
    return f"{' and '.join(names)} {match[1] or match[2]} {match[3]}"


def _capitalize_initial(text: str) -> str:
    return text[:1].upper() + text[1:]


def lowercase_initial(text: str) -> str:
    first_word = text.partition(" ")[0].lower()
    is_common = first_word != "i" and (is_function_word(first_word) or bool(get_lemmas(first_word)))
    return text[:1].lower() + text[1:] if is_common else text
