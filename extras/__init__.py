"""Variants of the model, and scripts for figures, ablations and the benchmark."""
