"""What a trained ranker is, and how it scores."""
