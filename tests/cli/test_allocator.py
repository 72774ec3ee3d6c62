import platform
import subprocess
import sys

import pytest

# It runs in a subprocess, because other tests have already configured the allocator of this one.
PROGRAM = """
import ctypes
from unittest.mock import patch

import numpy as np

import framer
from framer.cli.allocator import configure_allocator
from framer.cli.main import run_command
from framer.utils.devices import run_memory_release_hooks

model = framer.load("draft")
image = np.zeros((32, 32, 3), np.uint8)
model.interpolate(image, image, 3)
assert configure_allocator.cache_info().misses == 0
with patch.object(ctypes, "CDLL") as load_library:
    libc = load_library.return_value
    run_memory_release_hooks()
    assert not libc.mock_calls
    assert run_command(run_memory_release_hooks) == 0
    assert (libc.mallopt.call_count, libc.malloc_trim.call_count) == (3, 1)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_only_command_line_configures_allocator():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
