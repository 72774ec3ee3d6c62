"""What is particular to Wan 2.1: its VACE pipeline, and its first-last-frame pipeline."""
