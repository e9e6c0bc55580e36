"""SigLIP: the architecture in `modeling.py`, and its checkpoint keys in `params.py`."""
