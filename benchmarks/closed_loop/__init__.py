"""Thirty days in which each pipeline serves the traffic that it learns from. Clicks are simulated."""
