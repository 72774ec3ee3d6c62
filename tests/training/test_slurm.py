import os
import shutil
import subprocess

import pytest

from tests.training.runs import ROOT

STUB_COMMANDS = {
    "scontrol": "echo first; echo second",
    "srun": 'shift; SLURM_PROCID=11 SLURM_LOCALID=3 SLURM_NTASKS=16 exec "$@"',
    "python": 'echo "$$ $MASTER_ADDR $RANK $LOCAL_RANK $WORLD_SIZE"; printf "%s\\n" "$@"',
}


@pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="needs bash")
def test_slurm_task_executes_trainer_without_launcher(tmp_path):
    """A launcher would kill the trainer before it has saved its checkpoint."""
    for name, script in STUB_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho $$ > {tmp_path}/{name}.pid\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "nodes"}
    command = ["bash", ROOT / "scripts/train.slurm", "config.yaml", "data.path=my clips"]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    task_pid = (tmp_path / "srun.pid").read_text().strip()
    assert lines == [f"{task_pid} first 11 3 16", "scripts/train.py", "config.yaml", "data.path=my clips"]
