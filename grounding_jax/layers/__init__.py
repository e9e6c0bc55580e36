"""Layers that encoders and models share, and geometric features and relations of boxes."""
