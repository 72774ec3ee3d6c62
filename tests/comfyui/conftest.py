"""A mock of the parts of ComfyUI that the nodes use."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch


class InterruptError(Exception):
    pass


@pytest.fixture
def comfy(tmp_path, monkeypatch):
    host = SimpleNamespace(
        models=tmp_path / "models", progress=[], free_memory_calls=[], check_count=0, interrupt_at=None
    )
    host.InterruptError, host.device, directories = (
        InterruptError,
        torch.device("cpu"),
        {"loras": [str(host.models / "loras")]},
    )

    def check_interrupted():
        host.check_count += 1
        if host.check_count == host.interrupt_at:
            raise InterruptError

    progress_bar = SimpleNamespace(update_absolute=lambda done, total: host.progress.append((done, total)))
    management = SimpleNamespace(
        get_torch_device=lambda: host.device,
        unet_offload_device=lambda: torch.device("cpu"),
        free_memory=lambda *arguments: host.free_memory_calls.append(arguments),
        soft_empty_cache=lambda: None,
        throw_exception_if_processing_interrupted=check_interrupted,
    )
    modules = {
        "comfy": SimpleNamespace(model_management=management),
        "comfy.utils": SimpleNamespace(ProgressBar=lambda total: progress_bar),
        "folder_paths": SimpleNamespace(
            models_dir=str(host.models),
            add_model_folder_path=lambda name, path: directories.setdefault(name, []).append(path),
            get_folder_paths=directories.get,
            get_filename_list=lambda name: sorted(file.name for file in Path(directories[name][0]).glob("*")),
            get_full_path_or_raise=lambda name, file: str(Path(directories[name][0], file)),
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    host.nodes = importlib.import_module("framer.comfyui.nodes").NODE_CLASS_MAPPINGS

    def run_node(name, **input_values):
        """Run a node as ComfyUI does: with every widget's default, and in inference mode."""
        node = host.nodes[f"Framer{name}"]
        inputs = {key: declaration for group in node.INPUT_TYPES().values() for key, declaration in group.items()}
        defaults = {
            key: declaration[1]["default"]
            for key, declaration in inputs.items()
            if declaration[1:] and "default" in declaration[1]
        }
        with torch.inference_mode():
            outputs = getattr(node(), node.FUNCTION)(**defaults | input_values)
        assert len(outputs) == len(node.RETURN_TYPES)
        return outputs if len(outputs) > 1 else outputs[0]

    host.run_node = run_node
    yield host
    for name in [name for name in sys.modules if name.startswith("framer.comfyui.")]:
        del sys.modules[name]
