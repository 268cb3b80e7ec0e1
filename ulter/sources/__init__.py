"""Users' files and frames, as batches of click rows."""
