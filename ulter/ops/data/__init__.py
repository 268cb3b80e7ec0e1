"""Versioning, reading and validating a workspace's data."""
