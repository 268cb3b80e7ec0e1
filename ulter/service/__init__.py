"""The serving path: the reranker, its HTTP service, and the record of what it served."""
