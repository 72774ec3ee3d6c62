"""Runs Python commands as CPU processes. They fork from one server, which saves each the import of torch."""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).parents[2]
CPU_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
PRELOADED_MODULES = ["framer.training.trainer", "framer.training.objectives.diffusion"]


class PythonProcess:
    """`python *command` in its own process group, with the interface of `subprocess.Popen`."""

    def __init__(self, command, environment):
        has_fork_server = "forkserver" in multiprocessing.get_all_start_methods()
        context = multiprocessing.get_context("forkserver" if has_fork_server else "spawn")
        if has_fork_server:
            context.set_forkserver_preload(PRELOADED_MODULES)
        self.log_directory = tempfile.TemporaryDirectory()
        self.stderr_path = Path(self.log_directory.name, "stderr")
        self.stderr_path.touch()
        self.process = context.Process(target=_run_command, args=([*map(str, command)], environment, self.stderr_path))
        with patch.dict(os.environ, CPU_ENVIRONMENT):  # the first call starts the server
            self.process.start()
        self.pid = self.process.pid
        self.kill = self.process.kill

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def read_stderr(self):
        return self.stderr_path.read_text()

    def communicate(self, timeout=None):
        """Wait for the process, or kill it after `timeout` seconds. Return None and its standard error."""
        self.process.join(timeout)
        self.kill()
        self.process.join()
        with self.log_directory:
            return None, self.read_stderr()


def _run_command(command, environment, stderr_path):
    if hasattr(os, "setsid"):
        os.setsid()
    os.dup2(os.open(stderr_path, os.O_WRONLY | os.O_APPEND), 2)
    os.chdir(ROOT)
    os.environ.clear()
    os.environ.update(environment)
    if command[0] == "-c":
        sys.argv = ["-c", *command[2:]]
        exec(command[1], {"__name__": "__main__"})
    elif command[0] == "-m":
        sys.argv = command[1:]
        runpy.run_module(command[1], run_name="__main__")
    else:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


def start_processes(command, processes=1, **environment):
    """Start `python *command`, with the environment that a launcher would set."""
    environment = {**os.environ, **CPU_ENVIRONMENT, **environment}
    if processes == 1:
        return [PythonProcess(command, environment)]
    with socket.create_server(("127.0.0.1", 0)) as server:
        unused_port = server.getsockname()[1]
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused_port)}
    environment |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    ranks = map(str, range(processes))
    return [PythonProcess(command, environment | {"RANK": rank, "LOCAL_RANK": rank}) for rank in ranks]


def wait_for_processes(processes):
    """Assert that all processes succeed, and return the standard error of each."""
    stderr_outputs = [process.communicate(timeout=300)[1] for process in processes]
    assert not any(process.returncode for process in processes), stderr_outputs
    return stderr_outputs
