"""ComfyUI's entry point, for a clone of this repository in its custom_nodes directory. See docs/comfyui.md."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

if "folder_paths" in sys.modules:  # one of ComfyUI's modules. pytest imports this file too
    # Only the package is made importable. On sys.path, our "tests" and "configs" would shadow other nodes'.
    spec = PathFinder.find_spec("framer", [str(Path(__file__).parent)])
    sys.modules["framer"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["framer"])

    from framer.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

    __all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
