"""DIGN: the Disentangled Interventional Graph Network (Mu et al., AAAI 2021).

In the order of the paper's equations, the modules are graph.py, fusion.py, independence.py and
model.py. docs/reference/dign.md maps each equation to its function.
"""
