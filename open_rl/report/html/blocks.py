"""The form in which the page holds data. `assets/state.js` reads it back."""

import base64
import json
import zlib
from typing import Any

import numpy as np

# In place of a logprob or a gap, for a token that has none.
ABSENT = -128


def as_json(value: Any) -> bytes:
    """One line. JavaScript's parser refuses NaN and Infinity, so they become strings."""
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
    except ValueError:
        return as_json(json.loads(json.dumps(value), parse_constant=str))


def quantize(values: np.ndarray) -> np.ndarray:
    """A byte each: within 5% or 0.0001, up to a size of 50. NaN becomes the largest."""
    codes = np.nan_to_num(11 * np.arcsinh(1000 * values.clip(-99, 99)), nan=127)
    return codes.round().clip(-127, 127).astype(np.int8)


def encode_block(*parts: bytes) -> bytes:
    """Gzip in base64. Each part gets a Huffman code of its own, as their bytes are unalike."""
    gzip = zlib.compressobj(1, wbits=31)
    packed = [gzip.compress(part) + gzip.flush(zlib.Z_BLOCK) for part in parts]
    return base64.b64encode(b"".join(packed) + gzip.flush())
