"""Guards on features: those that leak the answer, and those that a log has lost."""
