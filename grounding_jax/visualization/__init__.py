"""Visualisation of predictions: boxes on images, explanations, and HTML pages."""
