"""What is known of each visitor. None of it is ever part of a model.

    a log or a request  ->  Visits  ->  History  ->  Tastes.inputs  ->  Lists.personal

A history holds plain events, and is read as of a page's time. So the order in which they arrived does not matter, and
training, the gate, `predict` and the service all get the same inputs from the same code.
"""
