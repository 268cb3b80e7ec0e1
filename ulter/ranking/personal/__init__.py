"""The personal part of the context form: replaying a log's visitors, and learning which of their signals help."""
