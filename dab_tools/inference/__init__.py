"""Prediction on image and video files."""
