"""Personalisation: RankLens, a simulated shop with tastes, and a million visitors."""
