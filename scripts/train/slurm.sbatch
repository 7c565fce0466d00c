#!/usr/bin/env bash
# Trains on one GPU. Submit it from the checkout, after `make install` on a node with a GPU:
#   sbatch scripts/train/slurm.sbatch configs/gsm8k.yaml [key=value ...]
# Five minutes before its time ends, the job saves and stops. Submit it again to resume.
#SBATCH --job-name=open-rl
#SBATCH --gpus=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=96G
#SBATCH --time=12:00:00
#SBATCH --signal=B:TERM@300
exec .venv/bin/open-rl train "$@"
