"""What `design = "auto"` does while it serves. Nothing here reads a clock, a file or a network.

    pages and outcomes -> Controller -> Plan: which version, how deep, and how many pages to hold back or swap
    pages and outcomes -> LiveMemory -> what to add to the champion's scores

A `Reranker` runs both itself. `ulter serve` runs one controller, and a memory in each worker.
"""
