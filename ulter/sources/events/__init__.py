"""Streams of requests and actions, joined into click tables."""
