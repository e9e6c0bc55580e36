"""Few-shot detection of custom classes: linear probes, exemplars and query rewriting."""
