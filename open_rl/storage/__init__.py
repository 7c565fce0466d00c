"""Reads and writes what a run keeps on disk.

The package takes a run's config, its groups of episodes and its checkpoints. It gives the run
folder's layout and the checks that guard a resume (`run_dir`), saved rollouts and metrics that can
be read back (`saved_rollouts`, `metrics_log`), and Hugging Face exports with their copies in a
second folder or a bucket (`exports`, `copies`).
"""
