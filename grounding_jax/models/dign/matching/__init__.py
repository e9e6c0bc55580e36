"""The shipped DIGN (`dign_matching`), whose motifs match words with geometry.

Each phrase independently selects a shortlist of regions (`nodes.py`). Every phrase pair and every
region pair gets a distribution over the motifs (`edges.py`). A layer then raises the logits of the
regions whose edges to another phrase's regions have the same motifs as the words between the two
phrases (`layer.py`). docs/reference/dign.md defines the equations, whose numbers start with M.
"""
