import hashlib
from pathlib import Path

import pytest
from filelock import FileLock

import null_gpu


@pytest.fixture(scope="session")
def tiny_model():
    """Gives the folder of a small random model of the named kind, which a test must not change.

    The folder outlasts the tests, because its path is in the key of vLLM's compile cache.
    """
    import tiny

    version = hashlib.sha256(Path(tiny.__file__).read_bytes()).hexdigest()[:12]

    def build(kind="llama"):
        folder = null_gpu.CACHE / f"tiny-{version}" / kind
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.with_suffix(".built").exists():
                tiny.save_model(kind, folder)
                folder.with_suffix(".built").touch()
        return folder

    return build
