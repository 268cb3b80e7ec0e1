"""What a model knows beside its weights, and keeps learning from each event: its state.

    pages and outcomes -> Correction -> Showings -> Signal.update
    Lists and the prior's scores -> Signal.read -> what to add to each score

`replay` makes the showings from a log, and `feed` from events as they arrive. Both give the same state.
"""
