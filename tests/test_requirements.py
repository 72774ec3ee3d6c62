"""The bounds in requirements.txt, which ComfyUI installs. `make test-lower-bounds` runs this file at those bounds."""

import os
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parent.parent


def parse_lower_bounds(lines):
    requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {requirement.name: Version(next(iter(requirement.specifier)).version) for requirement in requirements}


COMFYUI_BOUNDS = parse_lower_bounds((ROOT / "requirements.txt").read_text().splitlines())
PACKAGE_BOUNDS = parse_lower_bounds(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])


def test_requirements_cover_all_dependencies_of_the_nodes():
    assert PACKAGE_BOUNDS.keys() - COMFYUI_BOUNDS.keys() == {"torch", "torchmetrics", "fastapi", "uvicorn"}


@pytest.mark.skipif("FRAMER_LOWER_BOUNDS" not in os.environ, reason="needs the environment of test-lower-bounds")
def test_lower_bounds_are_installed_and_compatible():
    for name, bound in (COMFYUI_BOUNDS | {"torch": PACKAGE_BOUNDS["torch"]}).items():
        assert Version(version(name)).release[:2] == (bound.major, bound.minor), name

    from framer.diffusion.lora import add_trainable_lora  # peft 0.17 cannot be imported beside transformers 5

    network = torch.nn.Sequential(torch.nn.Linear(4, 4))
    add_trainable_lora(network, rank=2, convolutions=False)
    assert sum(weight.numel() for weight in network.parameters() if weight.requires_grad) == 2 * 4 * 2
