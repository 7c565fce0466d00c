"""Operating-system services that know nothing about RL, for every other package to use.

The modules take paths, commands and import names. They give atomic files and checksums, child
processes that end with their parent, signal handling, terminal output, and users' loaded code.
"""
