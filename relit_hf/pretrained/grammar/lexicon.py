"""The closed word classes of the grammar that answers are verified against, and morphology for all other words."""

import re
from functools import lru_cache

from ...text.english import get_lemmas


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


COPULAS = _split_words("is are am was were")
MODALS = _split_words("can may must shall should will needn't")
AUXILIARIES = COPULAS | MODALS | _split_words("has have had does do did")
NEGATIONS = _split_words("not never")
CONJUNCTIONS = _split_words(", and or but nor")
RELATIVE_PRONOUNS = _split_words("who that which whose")
INDEFINITE_ARTICLES = _split_words("a an")
DEFINITE_DETERMINERS = _split_words("the my our this that")
DETERMINERS = INDEFINITE_ARTICLES | _split_words("the any his her its their your")  # omitted from a predicate
PREPOSITIONS = _split_words(
    "of in on at to for from by with without into onto about after before during under over near inside outside within"
)
ADJUNCT_OPENERS = _split_words("with in on at by yesterday today last")
GENERIC_NOUNS = _split_words("person people thing item individual goods those one")
PERSON_VARIABLES = _split_words("someone somebody anyone anybody everyone everybody nobody whoever you")
VARIABLES = PERSON_VARIABLES | _split_words("something anything everything nothing whatever")
SUBJECT_PRONOUNS = _split_words("he she it they")
POSSESSIVE_PRONOUNS = {"his": "he", "her": "she", "its": "it", "their": "they", "your": "you"}
THIRD_PERSON_PRONOUNS = SUBJECT_PRONOUNS | POSSESSIVE_PRONOUNS.keys() - {"your"}
FOCUS_ADVERBS = _split_words("also always automatically still now currently definitely already certainly therefore too")

# A sentence with one of these words is unreadable.
HEDGES = _split_words(
    """
    would could might ought maybe perhaps probably possibly usually often sometimes rarely seldom generally typically
    normally mostly hardly barely scarcely almost nearly allegedly supposedly reportedly apparently formerly
    previously necessarily otherwise instead however although though
    """
)
# Words that begin a clause inside a predicate. The rest of that predicate is not analyzed.
EMBEDDING_WORDS = RELATIVE_PRONOUNS | _split_words("whom what how why where until till while he she they we")
# Words with which a sentence can negate or restrict a statement.
RESTRICTIONS = NEGATIONS | _split_words(
    "no none nor neither nobody nothing needn't only unless until till without except excepting excluding but"
)
# Negation, modality, quantification, condition, exception and embedding. A predicate with one is opaque or unreadable.
OPERATORS = (
    (AUXILIARIES | VARIABLES | HEDGES | EMBEDDING_WORDS | RESTRICTIONS)
    | _split_words("either if then because whereas when whenever whether provided assuming despite regardless there")
) - {"have", "you", "that", "without"}
PARTIAL_QUANTIFIERS = _split_words("some most many few several half certain other such these both various")
REPORTING_VERBS = _split_words("say claim think believe deny doubt hope pretend suppose imagine allege seem dream")
# Words with which a statement can withdraw another one without negating its predicate.
EXCLUSIONS = _split_words("except exception exempt exclude excuse ban bar prohibit forbid disqualify ineligible")
DEFEATERS = EXCLUSIONS | _split_words(
    """
    override overrule supersede waive revoke suspend cancel abolish repeal rescind
    withdraw lift deny refuse reject expire lapse terminate end stop cease lose
    forfeit resign quit retire dismiss fire demote remove close void invalid unavailable obsolete outdated
    false untrue wrong incorrect mistake lie joke forge fake block prevent restrict limit change discontinue die
    withhold pause freeze postpone final decline
    """
)
# Modifiers after which a noun no longer applies: a former manager is not a manager.
PRIVATIVE_MODIFIERS = _split_words(
    """
    former ex past previous prior future prospective potential possible probable likely aspiring would-be alleged
    supposed apparent so-called self-styled fake false counterfeit bogus phony pretend imaginary fictional virtual
    artificial mock toy model plastic stuffed honorary assistant associate deputy vice trainee apprentice student
    cadet candidate interim provisional temporary partial non quasi pseudo semi invalid inactive void dead late
    acting shadow trial wannabe other another rival different training disguise part name waiting sea guinea
    """
)
# Modifiers that are relative to their noun: a small elephant is not small.
RELATIVE_MODIFIERS = _split_words(
    "small large big little tiny huge giant tall short long heavy light fast slow good bad great poor old cheap "
    "senior junior chief criminal minor"
)
# Modifiers that are relative to a person's role: a licensed nurse who is a driver need not be a licensed driver.
ROLE_MODIFIERS = _split_words("new skilled registered certified licensed qualified trained approved experienced")
# Each key excludes its value.
ANTONYMS = {
    **{"part-time": "full-time", "full-time": "part-time", "temporary": "permanent", "permanent": "temporary"},
    **{"child": "adult", "minor": "adult", "adult": "minor"},
}
# With an indefinite subject, these predicates describe one instance: "a member is sick".
EPISODIC_PREDICATES = _split_words("want wants asks complains sick ill late absent injured missing here outside")
OTHER_TIMES = _split_words("next tomorrow last yesterday")  # "a member from next week" is not a member now
NAMED_KINDS = _split_words(
    "project team account server flight ward professor nurse officer"
)  # "Project Falcon" is a project
CLASSIFYING_OWNERS = _split_words("reader driver resident visitor")  # "a driver's license" mentions no driver
DOCUMENTS = _split_words("permit license licence certificate pass ticket card passport visa key")  # held means owned
# A label that consists of these words introduces facts: "Status: Bo is a driver".
FACT_LABEL_WORDS = _split_words("status update record file case list current open today 's this week month quarter")
SCOPE_NOUNS = _split_words("tier plan branch office campus")  # a heading such as "London office" limits its rules
PARTICLES = _split_words("out off away")  # a past event with one of these may end a state: "ran out", "was laid off"
# Participles after which a noun still applies.
QUALIFYING_PARTICIPLES = _split_words(
    """
    registered certified licensed qualified trained verified approved experienced accredited authorized authorised
    self-employed salaried enrolled insured married disabled injured unaccompanied damaged opened unopened used
    refurbished discounted personalized personalised imported
    """
)
STATIVE_VERBS = _split_words("have own hold live belong like love know manage lead need owe want contain")
STATIVE_PARTICIPLES = _split_words("married employed enrolled suspended banned insured locked based certified licensed")
CHANGE_VERBS = _split_words("become leave move transfer give sell shut break spend return replace")
GRANT_PARTICIPLES = _split_words("given granted issued awarded")  # "is given a key" means "gets a key"
SYNONYMS = {"receive": "get", "require": "need", "qualify": "eligible"}
INTRANSITIVE_VERBS = _split_words("arrive live work stay remain fail depart travel")  # never passive after "and"
MEASURE_VERBS = _split_words("cost total weigh last measure")
# Nouns with which a sentence refers to the text itself.
DISCOURSE_NOUNS = _split_words(
    "rule policy statement sentence claim requirement restriction provision clause benefit privilege right offer above"
)
# Without an object of its own, such a predicate is about the rule before it: "temps are not eligible".
ENTITLEMENTS = _split_words("eligible entitled qualify covered included allowed permitted")
REQUIREMENTS = _split_words("required needed necessary")
ANAPHORIC_OBJECTS = DISCOURSE_NOUNS | _split_words("it this them him her one scheme program programme plan")
ANAPHORS = _split_words(
    "rule policy statement sentence this these such same following former latter above below however otherwise instead"
)
# Words with which a heading limits the validity of the sentences below it.
HEADING_QUALIFIERS = _split_words(
    """
    former previous past future false fake old draft
    proposed proposal planned suggested myth rumor rumour misconception hypothetical example unconfirmed
    unverified archived deprecated optional weekend weekday summer winter night christmas easter
    midnight noon emergency just wish goal idea fiction claim opinion belief assumption allegation
    """
)
_PERSON_NOUNS = _split_words(
    """
    man woman boy girl child son wife husband friend colleague boss partner spouse baby aunt uncle cousin niece nephew
    adult guest staff intern nurse cook chef pilot citizen person veteran client patient parent student resident
    graduate undergraduate agent analyst user pupil associate clerk coach guard captain mechanic secretary
    athlete delegate representative apprentice professional fellow aide
    """
)
_PERSON_SUFFIX = re.compile(
    r"(?!.*(?:order|computer|server|container|letter|number|paper|door|floor)$).{3,}(?:er|or|ee|ist|ian|ant)"
)
_INVARIANT_PLURALS = _split_words("staff people personnel police cattle sheep fish deer those")
_INVARIANT_PARTICIPLES = _split_words("cost read put set cut let hit shut run come become")


@lru_cache(maxsize=2**16)
def singularize(word: str) -> str:
    """The singular of a lowercase noun. Other words, and capitalized names, are only lowercased."""
    if word != word.lower() or word in GENERIC_NOUNS or word == "'s":
        return word.lower()
    prefix, hyphen, suffix = word.rpartition("-")
    if lemmas := get_lemmas(suffix):
        return prefix + hyphen + lemmas.get("NOUN", lemmas.get("VERB", suffix) if suffix.endswith("s") else suffix)
    return re.sub(r"(?<=[sxz])es$|(?<=[sc]h)es$|(?<=..[^su])s$", "", re.sub("(?<=..)ies$", "y", word))


@lru_cache(maxsize=2**16)
def is_plural(word: str) -> bool:
    word = word.lower()
    return word in _INVARIANT_PLURALS or word == "goods" or singularize(word) != word


@lru_cache(maxsize=2**16)
def lemmatize_verb(word: str) -> str | None:
    """The base form of `word`, or None if the dictionary has it only as another part of speech."""
    if not word.islower() or not word[0].isalpha():
        return None
    if lemmas := get_lemmas(word):
        return lemmas.get("VERB")
    return re.sub("(?<=...)(?:ed|ing)$", "", singularize(word))


@lru_cache(maxsize=2**16)
def is_base_verb(word: str) -> bool:
    return lemmatize_verb(word) == word and word not in DETERMINERS | DEFINITE_DETERMINERS


@lru_cache(maxsize=2**16)
def is_certain_verb(word: str) -> bool:
    """Whether `word` is almost always a verb, although many English verbs are also nouns."""
    is_common_verb = lemmatize_verb(word) in ("get", "need", "pay", "work", "like")
    return word in AUXILIARIES or set(get_lemmas(word)) == {"VERB"} or is_common_verb


@lru_cache(maxsize=2**16)
def is_participle(word: str) -> bool:
    """Whether `word` can be a past participle or a past tense."""
    is_inflected = lemmatize_verb(word) not in (None, word) and not word.endswith(("s", "ing"))
    return (is_inflected and word not in COPULAS | MODALS) or word in _INVARIANT_PARTICIPLES


def is_gerund(word: str) -> bool:
    return word.endswith("ing") and lemmatize_verb(word) not in (None, word)


def is_adjective(word: str) -> bool:
    """Words that the dictionary lacks, such as "full-time", count as adjectives."""
    lemmas = get_lemmas(word.lower())
    return not lemmas or "ADJ" in lemmas or is_participle(word)


def is_adverb(word: str) -> bool:
    return word.endswith("ly") and set(get_lemmas(word)) == {"ADV"}


def is_person_noun(word: str) -> bool:
    singular = singularize(word.lower())
    return singular in _PERSON_NOUNS or bool(_PERSON_SUFFIX.fullmatch(singular))


def is_privative(word: str) -> bool:
    has_privative_prefix = word.partition("-")[0] in PRIVATIVE_MODIFIERS and word != "part-time"
    return word in PRIVATIVE_MODIFIERS or has_privative_prefix or is_defeater(word)


def is_exclusion(word: str) -> bool:
    return word in EXCLUSIONS or lemmatize_verb(word) in EXCLUSIONS


@lru_cache(maxsize=2**16)
def is_defeater(word: str) -> bool:
    return word in DEFEATERS or singularize(word) in DEFEATERS or lemmatize_verb(word) in DEFEATERS
