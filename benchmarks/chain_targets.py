"""Chain-of-thought targets for a LoRA baseline, derived from rows that have only an answer."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from relit_hf.rows import Row
from relit_hf.text.sentences import split_sentences

EdgeType = tuple[str, bool]  # a sentence's template, and whether the edge goes from its first name to its second
EdgePath = list[tuple[str, EdgeType]]  # each node after the start, with the type of the edge that leads to it


def prepend_chains(rows: Sequence[Row]) -> list[Row]:
    """Put each row's chain before its answer, as in `a -> b -> c. Yes`.

    The data has no proofs. So rare words are taken as names, and a sentence template gets the direction in which it is
    most often traversed from the first name of a question to the last.
    """
    word_counts = Counter(word for row in rows for word in set(re.findall(r"\w+", f"{row.context} {row.question}")))

    def find_names(text: str) -> list[str]:
        return [word for word in re.findall(r"\w+", text) if word_counts[word] < len(rows) / 10]

    def iter_edges(row: Row) -> Iterator[tuple[str, str, EdgeType]]:
        for sentence in (row.context[span.start : span.stop] for span in split_sentences(row.context)):
            if len(names := find_names(sentence)) == 2:
                template = " ".join(word for word in re.findall(r"\w+", sentence) if word not in names)
                yield names[0], names[1], (template, True)
                yield names[1], names[0], (template, False)

    def find_paths(row: Row, is_allowed: Callable[[EdgeType], bool]) -> dict[str, EdgePath]:
        """Search breadth-first from the question's first name."""
        paths: dict[str, EdgePath] = {find_names(row.question)[0]: []}
        edges = [edge for edge in iter_edges(row) if is_allowed(edge[2])]
        while frontier := {
            target: [*paths[source], (target, edge_type)]
            for source, target, edge_type in edges
            if source in paths and target not in paths
        }:
            paths |= frontier
        return paths

    traversal_counts = Counter(
        edge_type
        for row in rows
        for _, edge_type in find_paths(row, lambda _: True).get(find_names(row.question)[-1], [])
    )

    def is_forward(edge_type: EdgeType) -> bool:
        return traversal_counts[edge_type] > traversal_counts[edge_type[0], not edge_type[1]]

    chained_rows = []
    for row in rows:
        paths, question_names = find_paths(row, is_forward), find_names(row.question)
        path = paths.get(question_names[-1]) or max(paths.values(), key=len)
        chain = " -> ".join([question_names[0], *(name for name, _ in path)])
        chained_rows.append(replace(row, answer=f"{chain}. {row.answer}"))
    return chained_rows
