"""The revenue guard: which orders the log is short of, and what the others say about a change of ranker."""
