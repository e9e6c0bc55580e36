"""Speed and accuracy benchmarks: `python -m benchmarks --help`. docs/speed.md has the method."""
