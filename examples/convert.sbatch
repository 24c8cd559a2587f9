#!/bin/bash
# One conversion over eight nodes that share a file system. Not tested on a real Slurm cluster.
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=4G
#SBATCH --requeue

srun restitch convert /shared/runs/llama /shared/exports/llama --to hf --config /shared/models/llama --distributed
