"""`dga_joint`: DGA's steps and one head, trained jointly on expressions, names and false texts.

docs/reference/dga.md has its equations, J1 to J12.
"""
