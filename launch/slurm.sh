#!/usr/bin/env bash
# Runs jax-anomaly on the GPUs of several Slurm nodes, one task to a GPU:
#
#   sbatch --nodes=4 --ntasks-per-node=8 --gres=gpu:8 launch/slurm.sh train DATA --workdir RUN
#
# Options given to sbatch override those below. SIGTERM, five minutes before the time limit, makes
# training save a checkpoint.
#
#SBATCH --job-name=jax-anomaly
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=jax-anomaly-%j.log
set -euo pipefail

mistake() { printf 'slurm.sh: %s\n' "$*" >&2; exit 2; }

[[ ${1-} =~ ^(train|calibrate|evaluate|predict)$ ]] ||
  mistake "give train, calibrate, evaluate or predict, and its arguments"
[[ ${SLURM_JOB_ID-} ]] || mistake "this is not a Slurm job: submit it with sbatch"
# JAX takes the GPU whose index is the task's on its node, so each task must see all of them.
[[ ! ${SLURM_GPUS_PER_TASK-} ]] ||
  mistake "--gpus-per-task hides GPUs from JAX: use --ntasks-per-node=G --gres=gpu:G"
program=$(command -v jax-anomaly) ||
  mistake "jax-anomaly is not on PATH: activate its environment before sbatch"

export PYTHONUNBUFFERED=1
trap : TERM # the job ends when this shell does: stay until the tasks have saved
# Some versions of srun do not inherit --cpus-per-task.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  "$program" "$1" --distributed "${@:2}"
