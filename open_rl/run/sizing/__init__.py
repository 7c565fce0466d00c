"""Takes a RunSpec and the machine, and gives each process its place and its share of memory."""
