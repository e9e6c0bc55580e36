"""External detectors, whose boxes become a model's candidates and whose scores its evidence."""
