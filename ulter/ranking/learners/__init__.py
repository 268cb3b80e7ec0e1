"""The learners that `auto` chooses among."""

from ulter.ranking.learners import linear, naive, svm, trees
from ulter.ranking.learners.base import Learner

# From the one to prefer when they are close. The naive baseline has to win clearly.
LEARNERS: dict[str, Learner] = {
    "linear": linear,
    "svm": svm,
    "trees": trees,
    "naive": naive,
}
