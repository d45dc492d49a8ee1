"""The evaluation loop, metrics and error analysis."""
