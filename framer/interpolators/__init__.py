"""The interface and registry of all interpolation models, and the render loop that drives them."""
