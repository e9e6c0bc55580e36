"""Evaluation: accuracy, recall, detection AP, calibration and error reports for a data split."""
