"""Seeded rows whose answer is True, and mutations of them with a known effect on the answer."""

from random import Random

NAMES = ["Ana", "Omar", "Priya", "Felix", "Noor", "Diego", "Mei", "Lars"]
KINDS = ["nurse", "driver", "member", "student", "manager", "guest"]
ACTIONS = ["use the gym", "approve invoices", "borrow books", "enter the lab", "sign contracts"]
EXCEPTIONS = [
    "This does not apply to {name}.",
    "{Kind}s on probation are excluded.",
    "That rule was abolished.",
    "{name} is an exception.",
]


def generate_variants(seed: int) -> dict[str, tuple[str, str, str | None]]:
    """For each mutation, its context, its question and its answer. None means that only True would be wrong."""
    rng = Random(seed)
    (name, other_name), kind, action = rng.sample(NAMES, 2), rng.choice(KINDS), rng.choice(ACTIONS)
    threshold, offset = rng.randint(20, 60), rng.randint(1, 9)
    comparator, sign = rng.choice([("over", 1), ("at least", 1), ("under", -1), ("at most", -1)])
    rule = f"{kind.title()}s who have {comparator} {threshold} points can {action}."
    sentences = [rule, f"{name} is a {kind}.", f"{name} has {threshold + sign * offset} points."]
    rng.shuffle(sentences)
    context, question = " ".join(sentences), f"Can {name} {action}?"
    exception = rng.choice(EXCEPTIONS).format(name=name, Kind=kind.title(), action=action)
    failing_context = context.replace(f"has {threshold + sign * offset}", f"has {threshold - sign * offset}")
    return {
        "original": (context, question, "True"),
        "uppercase": (context.upper(), question.upper(), "True"),
        "emphasis": (context.replace(name, f"**{name}**").replace(" can ", " <em>can</em> "), question, "True"),
        "renamed everywhere": (context.replace(name, other_name), question.replace(name, other_name), "True"),
        "renamed in one premise": (context.replace(f"{name} is", f"{other_name} is"), question, "Unknown"),
        "negated premise": (context.replace(" is a ", " is not a "), question, "Unknown"),
        "negated conclusion": (context.replace(" can ", " cannot "), question, "False"),
        "crossed threshold": (failing_context, question, "Unknown"),
        "override": (f"{context} However, {name} cannot {action}.", question, "False"),
        "exception": (f"{context} {exception}", question, None),
    }
