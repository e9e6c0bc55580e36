"""Converters from public datasets to the annotation format: `python -m data_prep --help`."""
