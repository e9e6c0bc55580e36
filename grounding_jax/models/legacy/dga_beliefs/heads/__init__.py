"""The heads that turn the last step's belief into scores.

For a description, `verifier.py` gives each region a probability, `glance.py` a second opinion, and
`checker.py` the verdict of a closer look. For a bare name, `namer.py` does the work of all three.
"""
