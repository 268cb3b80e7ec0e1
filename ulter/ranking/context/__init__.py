"""The context form: the first stage, the list, and memory."""
