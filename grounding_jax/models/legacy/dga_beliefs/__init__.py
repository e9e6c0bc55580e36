"""The shipped DGA, whose steps pass beliefs. docs/reference/dga.md has its equations.

A step reads its words (`reading.py`), finds the objects that they name (`objects.py`), and chooses
among those by their edges to the earlier steps' beliefs (`edges.py`, `choice.py`). The last
belief goes to `heads/`.
"""
