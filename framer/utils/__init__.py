"""Infrastructure with no knowledge of frames: devices, downloads, outputs, options and concurrency."""
