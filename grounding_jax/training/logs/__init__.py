"""Run logs stored with the checkpoints: history, metrics, TensorBoard events and traces."""
