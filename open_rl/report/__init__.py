"""Shows runs: as one HTML file, and as a wandb workspace."""
