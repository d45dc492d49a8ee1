"""Training setup, the trainer, checkpoints and the optimizer step."""
