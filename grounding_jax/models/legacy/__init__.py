"""Architectures that are kept for stored models. Only the model registry imports them."""
