"""Reading and writing images, video and audio, with their color metadata."""
