"""The numbers behind a verdict: how much better one order is than another, and how sure that is."""
