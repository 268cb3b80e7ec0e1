"""How deep to rerank: as deep as the log shows a gain.

Far down a long list, results are seen so seldom that lifting them adds more noise than evidence. So a challenger that
fails there is tried on the top results alone. Each such try has a tenth of the usual chance to pass by luck.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ulter.evaluation.verdict import Verdict

SHALLOWER_DEPTHS = (30, 10)
SHALLOWER_TAIL_SHARE = 0.1
MOST_OF_THE_DEEPEST = 2 / 3  # a depth nearer to the deepest than this would only repeat its trial

Verdicts = Mapping[str, Verdict]  # by form


def deepest_that_passes(
    deepest: Verdicts,
    at_depth: Callable[[int, float], Verdicts],
    overall: Callable[[Verdicts], Verdict],
) -> Verdicts:
    """The verdicts at the first depth where they pass `overall`; the `deepest` if there is none.

    `at_depth` judges at a depth, with a share of the usual tail.
    """
    first = overall(deepest)
    if first.promote or not first.depth:
        return deepest
    for depth in SHALLOWER_DEPTHS:
        if depth > MOST_OF_THE_DEEPEST * first.depth:
            continue
        verdicts = at_depth(depth, SHALLOWER_TAIL_SHARE)
        if overall(verdicts).promote:
            note = f"The log shows no clear gain from reranking the top {first.depth}, so rerank_depth must be {depth}."
            return {
                form: replace(verdict, reasons=[*verdict.reasons, note])
                for form, verdict in verdicts.items()
            }
    return deepest
