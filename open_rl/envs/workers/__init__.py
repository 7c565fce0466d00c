"""Runs users' environments, tools and agent loops in worker processes, apart from the rollouts.

This package takes one episode's calls (open, step, use tools, close) and gives back their results,
within the episode's time limit and even if a worker crashes. A call takes this path:

    rollout process:  EnvHandle -> EnvWorker (one of an EnvPool)
    worker process:   SessionHost -> EnvSession or LoopSession -> the user's code
"""
