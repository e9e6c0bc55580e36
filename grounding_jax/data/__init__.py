"""Prepared datasets: storage, sampling, collation into padded batches, and loading."""
