"""Preprocessing, datasets and synthetic scenes."""
