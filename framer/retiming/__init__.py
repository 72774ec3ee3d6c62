"""Retiming of whole videos: slow motion, speed ramps and frame rate conversion."""
