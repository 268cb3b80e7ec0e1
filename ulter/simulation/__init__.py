"""Simulated click logs with a known truth."""

from ulter.simulation.corpus import incumbent, synthetic_corpus, weak_ranker
from ulter.simulation.traffic import simulate
from ulter.simulation.users import Users

__all__ = ["Users", "incumbent", "simulate", "synthetic_corpus", "weak_ranker"]
