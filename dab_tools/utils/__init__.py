"""Device, distributed, console and output directory utilities."""
