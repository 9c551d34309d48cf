"""Run the repeated blocks of any diffusion transformer on plans, while the host keeps its weights and all else."""
