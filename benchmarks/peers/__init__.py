"""PyTorch and ONNX Runtime baselines, batched and padded as a competent user would write them."""
