"""The browser-based editor: a FastAPI server in front of the models, and a static single-page client in `static/`.

The page's labels and the stored keys use editors' terms. A "take" is a render job, a "path" is a trajectory, an
"object" is a region, and a "gap" is the interval between two frames of a video.
"""
