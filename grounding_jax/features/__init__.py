"""Feature extraction with the frozen encoders, which output named feature sets.

`image.py` encodes regions, `text.py` words and phrases, and `crops.py` the crops for reranking.
Each has one pure function, and the host-side code around it.
"""
