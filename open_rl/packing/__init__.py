"""Turns the episodes of a step into the arrays that the trainer reads.

The package takes episodes and their advantages. It gives each rank a list of packs, where a pack is
one row of tokens that holds many episodes and stores each shared prefix once. Nothing here imports
torch, so packing runs outside the trainer's process.
"""
