"""ComfyUI nodes. They only convert between ComfyUI's values and the Python API."""
