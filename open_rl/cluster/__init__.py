"""This package takes a run's `resources`, and gives processes on the right nodes and GPUs.

`placement` decides where each trainer rank and each actor (a vLLM server) goes. Node 0 leads the
run: through `nodes` it starts processes on the other nodes, each of which runs a `follower`.
`group` starts the ranks and joins them into a process group, and `ranks` has the collectives by
which rank 0 works for all of them. `launch` submits a run to Slurm or Beaker.
"""
