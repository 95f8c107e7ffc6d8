"""When and why the pretrained adapter answers Unsure.

The network proposes an answer. True and False stand only if `Verification` derives the same answer from the text, and
a proof that passes every check stands unless the network proposes its opposite.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .defeaters import find_conflicts, find_defeaters
from .grammar.formulas import is_opaque
from .near_misses import find_near_misses
from .relevance import find_unread_on_proof
from .unknowns import find_unread_on_goal
from .verification import Verification
from .word_roles import QUESTION, WordRolePredictions

TRUE, FALSE, UNKNOWN, UNSURE = "True", "False", "Unknown", "Unsure"
MIN_CONFIDENCE = 0.8  # an answer with a lower probability and no proof becomes Unsure
MAX_PROBABILITY = 0.999  # the logit of Unsure must stay finite
VERIFIER_PROBABILITY = 0.99  # that of an answer that the verifier imposes; it is not calibrated
MAX_QUOTED_SENTENCES = 3
REASONS = {
    "unread": "I could not read",
    "unverified": "I could not verify an answer from",
    "near miss": "The answer may depend on a different wording or an unstated kind in",
    "exception": "An exception may follow from",
    "open": "I follow general rules only for the thing asked about, so I could not check",
    "conflict": "Both a statement and its denial follow, from",
    "unsettled": "Thinking did not settle at",
    "unclear": "I could not read with confidence",
}


@dataclass(frozen=True)
class Abstention:
    cause: str  # a key of `REASONS`
    sentences: tuple[int, ...]  # the indices of the sentences at fault
    probability: float = VERIFIER_PROBABILITY
    prompt_sentences: Sequence[str] = ()  # the context's sentences after normalization

    def reason(self, sentences: Sequence[str], question: str) -> str:
        """The message for the user. It quotes `sentences`, unless markup changed their segmentation."""
        sentences = sentences if len(sentences) == len(self.prompt_sentences) else self.prompt_sentences
        texts = [question if index == QUESTION else sentences[index] for index in self.sentences]
        texts = list(dict.fromkeys(texts))
        quotes = " and ".join(f'"{" ".join(text.split())}"' for text in texts[:MAX_QUOTED_SENTENCES])
        remainder = f" and {len(texts) - MAX_QUOTED_SENTENCES} more" if len(texts) > MAX_QUOTED_SENTENCES else ""
        return f"{REASONS[self.cause]}{' the question' * (self.sentences == (QUESTION,))} {quotes}{remainder}"


def verify_answer(verification: Verification, answer: str, suspects: Sequence[int] = ()) -> Abstention | None:
    """Check `answer` against the parsed text. `suspects` are reported if the text does not prove a True or False."""
    if verification.goal is None:
        return Abstention("unread", (QUESTION,))
    if conflicts := find_conflicts(verification):
        return Abstention("conflict", conflicts)
    if not verification.proofs:
        if unread := find_unread_on_goal(verification):
            return Abstention("unread", unread)
        if answer == UNKNOWN:
            if is_opaque(verification.goal.formula):
                return Abstention("unread", (QUESTION,))
            return Abstention("near miss", indices) if (indices := find_near_misses(verification)) else None
        unread = tuple(index for index in suspects if index in verification.unread_indices)
        return Abstention("unread", unread) if unread else Abstention("unverified", (*suspects,) or (QUESTION,))
    if unread := find_unread_on_proof(verification):
        return Abstention("unread", unread)
    if defeaters := find_defeaters(verification):
        return Abstention("exception", defeaters)
    if answer == UNKNOWN or list(verification.proofs) != [answer == TRUE]:
        return Abstention("unclear", verification.proof_indices or (QUESTION,))
    return None


def find_proved_answer(verification: Verification, proposed_answer: str) -> str | None:
    """The verifier's True or False, if its proof passes every check and `proposed_answer` is not the opposite."""
    if len(verification.proofs) != 1:
        return None
    answer, opposite = (TRUE, FALSE) if True in verification.proofs else (FALSE, TRUE)
    return answer if proposed_answer != opposite and verify_answer(verification, answer) is None else None


def find_abstention(
    roles: WordRolePredictions,
    verification: Verification,
    answer_probabilities: Mapping[str, float],
    state_deltas: np.ndarray | None,
) -> Abstention | None:
    """Why the answer must be Unsure, or None. `state_deltas` has one value per word if thinking did not converge."""
    answer = max(answer_probabilities, key=answer_probabilities.__getitem__)
    is_proved = answer in (TRUE, FALSE) and bool(verification.proofs)
    if not roles.words["asks"].any() or (QUESTION in roles.unread and not is_proved):
        return Abstention("unread", (QUESTION,), roles.unread.get(QUESTION, 1.0))
    if state_deltas is not None:
        return Abstention("unsettled", (int(roles.sentence_indices[state_deltas.argmax()]),))
    if answer == UNSURE and len(asserting := roles.find_asserting_sentences()) > 1:
        return Abstention("conflict", asserting, answer_probabilities[UNSURE])
    is_confident = is_proved or (answer != UNSURE and answer_probabilities[answer] >= MIN_CONFIDENCE)
    if (answer == UNKNOWN or not is_confident) and (open_rules := roles.find_relevant_open_rules()):
        return Abstention("open", open_rules, 0.9)
    if not is_confident:
        if unread := find_unread_on_goal(verification):
            return Abstention("unread", unread)
        return Abstention("unclear", (roles.least_confident_sentence,), max(0.51, answer_probabilities[UNSURE]))
    is_unproved = answer != UNKNOWN and not verification.proofs
    return verify_answer(verification, answer, roles.find_used_sentences() if is_unproved else ())


def decode_sentences(roles: WordRolePredictions, token_texts: Sequence[str]) -> tuple[list[str], str]:
    """The text of each sentence of the context, and of the question."""
    indices = roles.sentence_indices.tolist()
    first_tokens = dict(zip(indices[::-1], roles.words["first_token"].tolist()[::-1], strict=True))
    last_tokens = dict(zip(indices, roles.words["last_token"].tolist(), strict=True))
    texts = {index: "".join(token_texts[first_tokens[index] : last + 1]).strip() for index, last in last_tokens.items()}
    # A sentence without words has no record.
    return [texts.get(index, "") for index in range(max(texts, default=-1) + 1)], texts.get(QUESTION, "")


def analyze_rows(
    config: Any,
    prompts: Sequence[np.ndarray],
    role_probabilities: np.ndarray,
    label_probabilities: Sequence[Sequence[float]],
    converged_flags: Sequence[bool],
    word_deltas: np.ndarray | None,
    token_texts: Sequence[Sequence[str]],
) -> list[tuple[WordRolePredictions, Abstention | None]]:
    """Each row's word role predictions and abstention.

    Args:
        config: Has the `hint_labels` and `answer_labels` of `ReLITConfig`.
        prompts: Each row's `WORD` records.
        role_probabilities: The role probabilities of the concatenated words of `prompts`, of shape (words, labels).
        label_probabilities: Each row's probability for each of `answer_labels`.
        converged_flags: Whether each row's thinking converged.
        word_deltas: The last state delta of each of the concatenated words.
        token_texts: Each row's decoded tokens.
    """
    results, stops = [], np.cumsum(list(map(len, prompts)))
    rows = zip(prompts, stops, label_probabilities, converged_flags, token_texts, strict=True)
    for words, stop, probabilities, converged, texts in rows:
        word_slice = slice(stop - len(words), stop - 1)  # the last record marks the end of the prompt
        roles = WordRolePredictions(words[:-1], role_probabilities[word_slice], config.hint_labels)
        sentences, question = decode_sentences(roles, texts)
        verification = Verification(sentences, question, roles.unread)
        state_deltas = None if converged or word_deltas is None else word_deltas[word_slice]
        answer_probabilities = dict(zip(config.answer_labels, probabilities, strict=True))
        proposed_answer = max(answer_probabilities, key=answer_probabilities.__getitem__)
        abstention = None
        if proved_answer := find_proved_answer(verification, proposed_answer):
            roles = replace(roles, supplied_answer=proved_answer if proved_answer != proposed_answer else None)
        elif abstention := find_abstention(roles, verification, answer_probabilities, state_deltas):
            probability = min(abstention.probability, MAX_PROBABILITY)
            abstention = replace(abstention, probability=probability, prompt_sentences=sentences)
        results.append((replace(roles, proof=verification.proof_indices), abstention))
    return results
