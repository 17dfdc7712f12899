#!/bin/bash
# One srun task for each rank:  sbatch launch/srun.sbatch exp.yaml [KEY=VALUE ...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Not every version of srun inherits the CPUs.
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" regkit run "$@"
