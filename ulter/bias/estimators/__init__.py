"""The fits behind a curve."""
