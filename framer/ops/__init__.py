"""Image operations: warping, resizing, filtering and blending, on NumPy arrays (`arrays`) and tensors (`tensors`)."""
