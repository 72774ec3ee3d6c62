"""scripts/train.py with the settings of configs/accelerate/fsdp.yaml. Accelerate offers FSDP only on GPUs."""

import os
import sys
from pathlib import Path

import yaml
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from framer.cli.main import main
from framer.training import trainer as trainer_module

original_make_accelerator = trainer_module.make_accelerator
original_run = trainer_module.Trainer.run


def make_fsdp_accelerator(config):
    accelerator = original_make_accelerator(config)
    settings = yaml.safe_load((Path(__file__).parents[2] / "configs/accelerate/fsdp.yaml").read_text())["fsdp_config"]
    os.environ.update({key.upper(): str(value) for key, value in settings.items()})
    accelerator.state.distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin()
    accelerator.state.parallelism_config = accelerator.state.device_mesh = None
    return accelerator


def run_sharded_trainer(trainer):
    assert all(isinstance(parameter, DTensor) for parameter in trainer.checkpoints.parameters.values())
    assert sum(isinstance(module, FSDPModule) for module in trainer.network.modules()) > 1  # each block is a unit
    original_run(trainer)


if __name__ == "__main__":
    trainer_module.make_accelerator = make_fsdp_accelerator
    trainer_module.Trainer.run = run_sharded_trainer
    raise SystemExit(main(["train", *sys.argv[1:]]))
