"""Dataset preparation, the training loop and sweeps, for any registered model."""
