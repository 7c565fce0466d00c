"""Writes and verifies a checkpoint's checksums, so that damage is found before weights load."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from xxhash import xxh3_128

from open_rl.errors import RunDirError, listing, reading
from open_rl.system.atomic import write_atomically

_CHECKSUMS = "checksums.json"


def write_checksums(checkpoint: Path) -> None:
    """Record the digest of every file under `checkpoint` in its checksums.json."""
    files = sorted(file for file in checkpoint.rglob("*") if file.is_file())
    names = [str(file.relative_to(checkpoint)) for file in files]
    digests = dict(zip(names, digest_files(files), strict=True))
    write_atomically(checkpoint / _CHECKSUMS, json.dumps(digests, indent=2) + "\n")


def require_intact(checkpoint: Path, advice: str = "", needed: Sequence[str] = ()) -> None:
    """Raise a RunDirError, with `advice` in it, if a checkpoint's file is missing or changed.

    A checkpoint from before 0.7.0 has no checksums, so only its `needed` files are looked for.
    """
    try:
        listed = checkpoint / _CHECKSUMS
        digests = dict(json.loads(listed.read_bytes())) if listed.exists() else {}
    except (OSError, ValueError, TypeError):
        problems = [f"{_CHECKSUMS} is unreadable"]
    else:
        expected = dict.fromkeys([*needed, *digests])
        problems = [f"{name} is missing" for name in expected if not (checkpoint / name).is_file()]
    if not problems:
        found = zip(digests, digest_files([checkpoint / name for name in digests]), strict=True)
        changed = [name for name, digest in found if digest != digests[name]]
        problems = [f"{name} does not match its checksum" for name in changed]
    if problems:
        raise RunDirError(f"{checkpoint} is damaged{advice}:{listing(problems)}")


def digest_files(files: Sequence[Path]) -> list[str]:
    """Return each file's digest. The hash releases the GIL, so threads read files in parallel."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(_digest, files))


def _digest(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()
