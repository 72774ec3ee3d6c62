"""The `framer` command. torch, NumPy, OpenCV and PyAV are imported only when a command runs, so `--help` is fast.

Each command has a module that defines its arguments. A `*_job` module holds the part that needs those imports.
"""
