"""Encodes the data that the page holds. `assets/state.js` decodes it."""

import base64
import json
import zlib
from typing import Any

import numpy as np

# This byte marks a token that has no logprob, or no gap between the trainer's and the sampler's.
ABSENT = -128


def as_json(value: Any) -> bytes:
    """Return one line of JSON. NaN and Infinity become strings, as JavaScript cannot parse them."""
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()
    except ValueError:
        return as_json(json.loads(json.dumps(value), parse_constant=str))


def quantize(values: np.ndarray) -> np.ndarray:
    """Encode each value as an int8 on a roughly logarithmic scale. NaN becomes the largest code.

    For magnitudes up to 50, the decoded value is within 5% or 0.0001 of the original.
    """
    codes = np.nan_to_num(11 * np.arcsinh(1000 * values.clip(-99, 99)), nan=127)
    return codes.round().clip(-127, 127).astype(np.int8)


def encode_block(*parts: bytes) -> bytes:
    """Return the parts as one gzip stream in base64.

    Each part starts a new deflate block with its own Huffman code, because the bytes of different
    parts are distributed very differently.
    """
    gzip = zlib.compressobj(1, wbits=31)
    packed = [gzip.compress(part) + gzip.flush(zlib.Z_BLOCK) for part in parts]
    return base64.b64encode(b"".join(packed) + gzip.flush())
