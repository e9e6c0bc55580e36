"""Ahead-of-time compilation for H100s, with no GPU present. docs/speed.md has the method."""
