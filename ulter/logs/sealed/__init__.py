"""A log that is too long to read every night: its days are sealed once, and a night trains on a sample of them."""
