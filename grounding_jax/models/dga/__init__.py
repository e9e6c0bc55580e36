"""DGA: Dynamic Graph Attention (Yang, Li and Yu, ICCV 2019).

In the order of the paper's equations, the modules are analyzer.py, static.py, dynamic.py and
model.py. docs/reference/dga.md maps each equation to its function.
"""
