"""Where the tests find files that are not beside them."""

from pathlib import Path

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
# Datasets and reference masks lie beside the repository. A test skips if it needs a missing one.
SHARED = ROOT.parent / "shared"
