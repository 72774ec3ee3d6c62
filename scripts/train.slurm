#!/usr/bin/env bash
# sbatch scripts/train.slurm configs/stage1.yaml data.path=data/openvid
# Submit it from the repository, with the virtual environment active. Submit it again to resume.
#SBATCH --job-name=framer
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=6
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500}
# Slurm starts one process per GPU. torchrun, which accelerate launch uses, would kill them 30 s after SIGTERM, before
# the checkpoint is saved. The single quotes defer the expansion of the rank variables to each task.
srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS \
    exec python scripts/train.py "$@"' train "$@"
