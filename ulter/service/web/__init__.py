"""The HTTP side of `ulter serve`: what runs in each worker process."""
