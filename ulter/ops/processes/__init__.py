"""Servers and workers that ulter starts."""
