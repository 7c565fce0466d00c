"""Environment variables that libraries read as they are imported."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

LIBRARY_SETTINGS = {
    # On a CPU, the trainer and the sampler share the cores. Threads that spin while they wait for
    # each other make both several times slower.
    "OMP_WAIT_POLICY": "PASSIVE",
    "OLMO_SHARED_FS": "1",  # Every rank can read the run folder.
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}


@contextmanager
def library_settings() -> Iterator[None]:
    """Apply each setting that the user has not made, and later restore the environment."""
    before = dict(os.environ)
    os.environ.update(LIBRARY_SETTINGS | before)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
