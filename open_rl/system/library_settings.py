"""Environment variables that libraries read as they are imported."""

# Apply these with `os.environ.setdefault`, so that a value which the user has set wins.
LIBRARY_SETTINGS = {
    # On a CPU, the trainer and the sampler share the cores. Threads that spin while they wait for
    # each other make both several times slower.
    "OMP_WAIT_POLICY": "PASSIVE",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}
