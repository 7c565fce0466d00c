"""This package takes the metrics and rollouts of runs, and gives an HTML page or wandb views."""
