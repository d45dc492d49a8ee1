"""Drawing, plots and attention maps."""
