#!/bin/bash
# Stage 2 on 4 hosts of 8 GPUs. Submit it again, as often as needed, to go on from the last checkpoint:
#     sbatch experiments/stage2.sbatch
#SBATCH --job-name=aurora-stage2
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
# Five minutes before the limit, SIGTERM makes the run save and exit.
#SBATCH --signal=TERM@300

# One process for each GPU. They find each other from Slurm's variables.
# The data and the run's folder must be on a file system that all the hosts share.
srun python -m experiments.stage2 --mesh 8x4 \
    --data era5.zarr --train 1981/2023 --validate 1979/1980 \
    --from v1.5 --out runs/paper/stage2
