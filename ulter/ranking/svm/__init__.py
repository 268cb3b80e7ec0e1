"""Propensity SVM-Rank and its solver."""
