"""Inference on new images: grounding, detection, segmentation and resumable batch jobs."""
