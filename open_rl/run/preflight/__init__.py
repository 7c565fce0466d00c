"""Takes a config's env, rewards and objective, and raises an error if a dry run shows a fault."""
