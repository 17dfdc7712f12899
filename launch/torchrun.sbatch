#!/bin/bash
# One torchrun for each node:  sbatch launch/torchrun.sbatch exp.yaml [KEY=VALUE ...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export HEAD PORT=$((10000 + SLURM_JOB_ID % 20000))
# torchrun would die of the USR1 that is meant for its ranks.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c 'trap "" USR1; exec torchrun \
    --nnodes="$SLURM_NNODES" --node-rank="$SLURM_NODEID" --master-addr="$HEAD" \
    --master-port="$PORT" --nproc-per-node="${PROCESSES:-gpu}" -m regkit run "$@"' - "$@"
