"""This package takes a config, and submits a Slurm or Beaker job that runs `open-rl train`."""
