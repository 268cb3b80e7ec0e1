"""The one number from which every step works out how much of a log it holds at a time.

A cell is one value of one feature. A step that needs many bytes for each cell takes a small share
of the budget. Steps that fit on a sample also size it from here, so a change can alter the models.
"""

CELL_BUDGET = 40_000_000  # 160 MB as float32
