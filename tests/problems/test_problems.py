import re
from collections import Counter, defaultdict
from itertools import product

import pytest

from relit_hf.problems import generate_chains, generate_families, generate_places, generate_routes
from relit_hf.problems.rules import VERBS, generate_problems

ANSWERS = ("True", "False", "Unknown")


@pytest.fixture(scope="module")
def problems():
    return generate_problems(1000)


def parse_context(context):
    facts, rules = set(), []
    for sentence in context.removesuffix(".").split(". "):
        if rule := re.fullmatch("If someone is (.+) then they are (.+)", sentence):
            rules.append((rule[1].split(" and "), rule[2]))
        else:
            facts.add(tuple(sentence.split(" is ")))
    return facts, rules


def negate_claim(claim):
    return claim.removeprefix("not ") if claim.startswith("not ") else f"not {claim}"


def find_proof_depth(name, claim, facts, rules, goals=()):
    """Backward chaining over the text, so that it shares nothing with the generator's solver."""
    if (name, claim) in facts:
        return 0
    depths = []
    for conditions, conclusion in rules:
        if conclusion == claim and claim not in goals:
            condition_depths = [
                find_proof_depth(name, condition, facts, rules, (*goals, claim)) for condition in conditions
            ]
            if None not in condition_depths:
                depths.append(1 + max(condition_depths))
    return min(depths, default=None)


@pytest.mark.parametrize("max_depth", [0, 1, 3, 5])
def test_answers_and_depths_match_a_solver_that_reads_the_text(max_depth):
    rows = generate_problems(150, seed=max_depth, max_depth=max_depth)
    for row in rows:
        name, claim = row["question"].removesuffix(".").split(" is ")
        proof, disproof = (
            find_proof_depth(name, goal, *parse_context(row["context"])) for goal in (claim, negate_claim(claim))
        )
        expected = {"True": (row["depth"], None), "False": (None, row["depth"]), "Unknown": (None, None)}
        assert (proof, disproof) == expected[row["answer"]]
        assert (row["depth"] is None) == (row["answer"] == "Unknown")
    assert {row["depth"] for row in rows} == {None, *range(max_depth + 1)}


def normalize_claim(text):
    """A predicate in one form, whatever its number, with `not` in front."""
    text = re.sub(r"^(is|are|does|do) ", "", text)
    return re.sub(rf"\b({'|'.join(VERBS)})s\b", r"\1", text)


def parse_varied_context(context):
    """Return the facts, and the rules with the subject that each is restricted to."""
    subject, verb = r"(the \w+|\w+)", rf"(?:is|are|do|does|(?:{'|'.join(VERBS)})s?) "
    facts, rules = set(), []
    for sentence in context.lower().removesuffix(".").split(". "):
        if match := re.fullmatch(rf"if {subject} (.+) then {subject} (.+)", sentence):
            name = None if match[1] in ("someone", "something") else match[1]
            conditions = re.split(f" and (?:{match[3]} )?", match[2])
            rules.append((name, [*map(normalize_claim, conditions)], normalize_claim(match[4])))
        elif match := re.fullmatch(rf"(?:anyone who|everything that) (.+?)(?<!and) ({verb}.+)", sentence):
            rules.append((None, [*map(normalize_claim, match[1].split(" and "))], normalize_claim(match[2])))
        elif match := re.fullmatch(r"(?:all )?(.+) (?:people|things) (.+)", sentence):
            rules.append((None, match[1].split(", "), normalize_claim(match[2])))
        else:
            name, claim = re.fullmatch(f"{subject} (.+)", sentence).groups()
            facts.add((name, normalize_claim(claim)))
    return facts, rules


def test_varied_problems_match_a_solver_that_reads_the_text():
    rows, restricted_count = generate_problems(200, max_depth=4, varied=True), 0
    for row in rows:
        ((name, claim),), _ = parse_varied_context(row["question"])
        facts, rules = parse_varied_context(row["context"])
        applicable_rules = [rule for subject_name, *rule in rules if subject_name in (None, name)]
        restricted_count += len(applicable_rules) < len(rules)
        proof, disproof = (
            find_proof_depth(name, goal, facts, applicable_rules) for goal in (claim, negate_claim(claim))
        )
        expected = {"True": (row["depth"], None), "False": (None, row["depth"]), "Unknown": (None, None)}
        assert (proof, disproof) == expected[row["answer"]], row
    assert restricted_count > 100 and len({row["question"].split()[-1] for row in rows}) > 60


def test_answers_hold_in_classical_logic_so_no_context_is_contradictory(problems):
    for row in problems[:3000:15]:
        facts, rules = parse_context(row["context"])
        name, claim = row["question"].removesuffix(".").split(" is ")
        words = set(re.findall(r"(\w+)(?:\.| and| then)", f"{row['context']} {row['question']}"))
        verdicts = set()
        for world in map(set, product(*((word, f"not {word}") for word in words))):
            is_consistent = all(fact in world for subject_name, fact in facts if subject_name == name)
            if is_consistent and all(
                conclusion in world for conditions, conclusion in rules if world.issuperset(conditions)
            ):
                verdicts.add(claim in world)
        assert verdicts == {"True": {True}, "False": {False}, "Unknown": {True, False}}[row["answer"]]


@pytest.mark.parametrize("negated", [False, True])
def test_answers_are_balanced_with_and_without_not(problems, negated):
    counts = Counter(row["answer"] for row in problems if (" not " in row["question"]) == negated)
    assert all(counts[answer] / len(problems) == pytest.approx(1 / 6, abs=0.01) for answer in ANSWERS)


def test_question_only_baseline_scores_at_chance(problems):
    split_index = len(problems) // 2
    answer_counts = defaultdict(Counter)
    for row in problems[:split_index]:
        answer_counts[row["question"]][row["answer"]] += 1
    is_correct = [
        max(ANSWERS, key=answer_counts[row["question"]].__getitem__) == row["answer"] for row in problems[split_index:]
    ]
    assert sum(is_correct) / len(is_correct) < 0.36


@pytest.mark.parametrize("rules", [False, True])
def test_negative_facts_and_conclusions_are_as_common_as_positive_ones(problems, rules):
    sentences = [sentence for context in {row["context"] for row in problems} for sentence in context.split(". ")]
    negative = [" not " in sentence for sentence in sentences if sentence.startswith("If") == rules]
    assert sum(negative) / len(negative) == pytest.approx(0.5, abs=0.03)


def test_unknown_questions_mostly_use_the_contexts_words(problems):
    unknown = [row for row in problems if row["answer"] == "Unknown"]
    uses_context_words = [
        set(re.findall(r"\w+", row["question"])) <= {"not", *re.findall(r"\w+", row["context"])} for row in unknown
    ]
    assert sum(uses_context_words) / len(uses_context_words) > 0.85


def test_contexts_are_distinct_and_run_from_two_sentences_to_sixteen(problems):
    contexts = Counter(row["context"] for row in problems)
    assert len({frozenset(context.removesuffix(".").split(". ")) for context in contexts}) == 1000
    assert {context.count(".") for context in contexts} == set(range(2, 17))
    assert sorted(contexts.values())[500] >= 12
    assert len({(row["context"], row["question"]) for row in problems}) == len(problems)


def test_generate_problems_is_deterministic_for_a_seed():
    assert generate_problems(20, seed=1) == generate_problems(20, seed=1) != generate_problems(20, seed=2)


def test_generate_problems_rejects_excessive_max_depth():
    with pytest.raises(ValueError, match="max_depth from 0 to 8"):
        generate_problems(1, max_depth=9)


def parse_roads(context):
    roads = re.findall(r"from (\w+) to (\w+)\.", context) + re.findall(r"(\w+) leads to (\w+)", context)
    return roads + [pair[::-1] for pair in re.findall(r"(\w+) can be reached from (\w+)", context)]


def test_route_answers_name_last_two_towns():
    rows = generate_routes(30, seed=2, depths=(1, 3, 64))
    assert len({row["answer"] for row in rows}) == len(rows) == 60
    for row in rows:
        successors, route = dict(parse_roads(row["context"])), re.findall(r"from (\w+)", row["question"])
        while route[-1] in successors:
            route.append(successors[route[-1]])
        assert len(route) == row["depth"] + 1
        assert row["answer"] == f"It passes {route[-2]} and ends in {route[-1]}."


def test_chain_answers_match_graph_reachability():
    for row in generate_chains(60, seed=2, depths=(1, 3, 9)):
        roads = parse_roads(row["context"])
        start, end = re.search(r"from (\w+) to (\w+)", row["question"]).groups()
        reached = {start}
        for _ in range(row["depth"] - 1):
            reached |= {destination for origin, destination in roads if origin in reached}
        assert end not in reached
        for _ in roads:
            reached |= {destination for origin, destination in roads if origin in reached}
        assert (end in reached) == (row["answer"] == "Yes")


def test_spatial_hints_match_answers_and_sentences():
    for row in generate_places(300, max_depth=1):
        target, origin = re.findall(r"\b[A-Z]\b", row["question"])
        x, y = map(int, row["hints"][target].split(","))
        assert row["hints"][origin] == "0,0"
        assert (x, y) == tuple(
            (positive in row["answer"]) - (negative in row["answer"])
            for positive, negative in (("east", "west"), ("north", "south"))
        )
        if row["context"].startswith(f"{target} is "):
            assert (x < 0) == bool(re.search("left|west", row["context"]))


def test_kinship_answers_match_the_stated_relation():
    rows = generate_families(400, max_depth=1)
    direct_rows = [
        (row, match) for row in rows if (match := re.fullmatch(r"(\w+) is the (\w+) of \w+\.", row["context"]))
    ]
    restricted_count = [
        (row["answer"], match[2]) for row, match in direct_rows if row["question"].split()[2] == match[1]
    ]
    assert len(restricted_count) > 5 and all(answer == word for answer, word in restricted_count)
