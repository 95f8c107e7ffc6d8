"""The generator's lexicon: a tokenizer's vocabulary by part of speech, pseudowords and everyday words."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from random import Random

from lemminflect import getAllLemmas, getInflection

from relit_hf.text.english import NUMBER_WORDS, is_function_word

# These are operators in some template, so they are never sampled as content words.
RESERVED = """
    someone somebody something anyone anybody anything everyone everybody everything nobody nothing none people person
    persons thing things individual individuals over under above below more less fewer least most many few much other
    another such same about after before until while because although though since except without there here where what
    which why how have has had having usually often sometimes probably perhaps maybe rarely seldom than once provided
    allowed permitted required able means mean implies given assuming considered
    item items goods yesterday tomorrow need needs whether between against
    exceed exceeds exceeded exceeding longer following exception excluding however cant dont
"""
SHORT_FUNCTION_WORDS = "no no no not nor or or and an if is all any can may the in on at to do so".split()
EVERYDAY = {
    "noun": """
        staff employee manager contractor intern member customer guest visitor student teacher nurse doctor driver
        resident patient applicant volunteer child adult senior user admin owner buyer seller passenger player man woman
        citizen veteran order product parcel ticket account invoice request claim refund discount badge licence permit
        card key laptop server file report room office building gym pool car bike dog cat bird fish mammal animal plant
        book loan fee bonus leave training approval access insurance shipping contract plan review meeting shift holiday
    """,
    "verb": """
        get get get get receive need need require own hold pay use enter access open approve sign wear work take book
        join vote drive borrow return buy sell order submit complete pass attend visit like see eat live park apply
        qualify ship cost come go carry bring earn keep make send read edit delete manage report belong fly swim run
    """,
    "adjective": """
        eligible active valid verified approved insured exempt free open closed locked late overdue urgent damaged
        expired new old young full empty safe private public paid certified trained senior remote permanent temporary
        full-time part-time refundable covered available fragile large small red blue green kind cold warm nice big
    """,
    "name": """
        Aisha Alan Alex Amir Ana Anna Ben Bob Carla Carlos Chen Chloe Dana Dave Diego Elena Eli Emma Eric Farah Fatima
        Fiona Gary Grace Hana Harry Hugo Ian Ines Jack James Jane Jin Joe Jonas Julia Kai Kate Kim Lars Lena Leo Li Lily
        Lucas Luis Maria Mark Max Maya Mei Mia Nadia Nina Noah Olga Omar Oscar Pat Pedro Priya Raj Ravi Rex Sam Sara
        Sofia Tara Theo Thomas Tom Vera Wei Will Yara Yusuf Zoe Plato Socrates Okafor Novak Tanaka Silva Khan Murphy
    """,
}


@cache
def inflect_word(lemma: str, tag: str) -> str:
    """`lemma` in the form of a Penn Treebank `tag`, such as NNS for the plural."""
    prefix, hyphen, last_word = lemma.rpartition("-")
    if lemma == "staff":  # LemmInflect gives "staffs"
        return lemma if tag == "NNS" else lemma + {"VBZ": "s", "VBG": "ing"}.get(tag, "ed")
    if not getAllLemmas(last_word) and tag in ("NNS", "VBZ"):
        return lemma + ("es" if lemma.endswith(("s", "sh", "ch", "x", "z")) else "s")
    return prefix + hyphen + next(iter(getInflection(last_word, tag)), last_word)


class Lexicon:
    def __init__(self, vocabulary: Iterable[str]) -> None:
        """`vocabulary` holds words, the most common first. Those with a capital serve as names."""
        reserved = {*RESERVED.split(), *NUMBER_WORDS}
        content_words = [word for word in vocabulary if not (is_function_word(word) or word.lower() in reserved)]
        self.words = {"any": [word for word in content_words if re.fullmatch("[a-z]{3,}", word)]}
        self.words["name"] = [
            word for word in content_words if re.fullmatch("[A-Z][a-z]{2,}", word) and not getAllLemmas(word.lower())
        ]
        self.words |= {"noun": [], "verb": [], "adjective": []}
        for word in self.words["any"]:
            # The dictionary lists every rare use. An adjective is seldom a noun, and a noun less often a verb.
            lemmas_by_tag = getAllLemmas(word)
            if word in lemmas_by_tag.get("ADJ", ()):
                self.words["adjective"].append(word)
            elif "ADV" not in lemmas_by_tag and all(lemmas == (word,) for lemmas in lemmas_by_tag.values()):
                self.words["noun"] += [word] * ("NOUN" in lemmas_by_tag)
                self.words["verb"] += [word] * ("VERB" in lemmas_by_tag) * (1 if "NOUN" in lemmas_by_tag else 3)
        self.everyday = {part_of_speech: text.split() for part_of_speech, text in EVERYDAY.items()}

    def sample_word(self, rng: Random, part_of_speech: str) -> str:
        """A noun, verb, adjective or name, or with `part_of_speech="any"` a word of any kind."""
        random_value = rng.random()
        if random_value < 0.06 or not self.words[part_of_speech]:
            return generate_pseudoword(rng).capitalize() if part_of_speech == "name" else generate_pseudoword(rng)
        if random_value < 0.075 and part_of_speech == "noun":
            return "".join(rng.choices("ABCDEFGHIKLMNPRSTUV", k=rng.randint(2, 3)))
        if random_value < (0.6 if part_of_speech == "name" else 0.35) and part_of_speech != "any":
            return rng.choice(self.everyday[part_of_speech])
        if part_of_speech == "adjective" and random_value > 0.75:
            word = inflect_word(self.sample_word(rng, "verb"), "VBN" if random_value > 0.78 else "VBG")
            return f"{self.sample_word(rng, 'noun')}-{word}" if rng.random() < 0.12 else word
        return _sample_by_frequency(rng, self.words[part_of_speech])


def generate_pseudoword(rng: Random) -> str:
    if rng.random() < 0.3:  # its tokens are those of function words, as in the name No-or
        word = "".join(rng.sample(SHORT_FUNCTION_WORDS, 2))
        if not (is_function_word(word) or getAllLemmas(word)):
            return word
    onsets = "b br ch d f g gl h j k l m n p qu r s scr sh st t v w y z".split()
    word = "".join(rng.choice(onsets) + rng.choice("aeiou") for _ in range(rng.randint(1, 2)))
    return word + rng.choice("b ck l m n p r rt sh x mpus rpus lus nt".split())


def _sample_by_frequency(rng: Random, words: Sequence[str]) -> str:
    """Sample with a bias towards low indices, which approximates word frequency."""
    return words[int(len(words) * rng.random() ** 1.7)]
