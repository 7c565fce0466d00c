"""A mock of S3 on loopback, and the environment that sends every S3 client to it."""

import os
import time
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

from cached_path.schemes.s3 import _get_s3_resource_client
from olmo_core import io

from loopback import serve


class S3:
    """Holds one bucket, and refuses uploads whose key ends in `refused` by quoting a secret."""

    def __init__(self):
        self.objects, self.refused, self.uploading, self.most_at_once = {}, None, set(), 0

    def __call__(self, method, path, body, headers):
        url = urlsplit(path)
        key = unquote(url.path).removeprefix("/bucket").lstrip("/")
        if method == "PUT":
            if self.refused and key.endswith(self.refused):
                return 403, b"<Error><Code>AccessDenied</Code><Message>hunter2</Message></Error>"
            self.uploading.add(key)
            time.sleep(0.2 * key.endswith("safetensors"))
            self.most_at_once = max(self.most_at_once, len(self.uploading))
            self.uploading.remove(key)
            self.objects[key] = body
        elif method == "DELETE":
            self.objects.pop(key, None)
        elif key and key not in self.objects:
            return 404, b""
        elif key:
            first, last = headers.get("Range", "0-").removeprefix("bytes=").split("-")
            content = self.objects[key]
            part = content[int(first) : int(last or len(content)) + 1]
            return 200, part, {"ETag": str(hash(content))}
        else:
            return 200, self.listing(**{k: v[0] for k, v in parse_qs(url.query).items()})
        return 200, b""

    def listing(self, prefix, delimiter="\0", **_):
        below = (key.removeprefix(prefix) for key in self.objects if key.startswith(prefix))
        entries = (
            f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
            if is_folder
            else f"<Contents><Key>{prefix}{name}</Key></Contents>"
            for name, is_folder in {rest.partition(delimiter)[:2] for rest in below}
        )
        return f"<ListBucketResult>{''.join(entries)}</ListBucketResult>".encode()

    def under(self, prefix):
        return {k.removeprefix(prefix): v for k, v in self.objects.items() if k.startswith(prefix)}


@contextmanager
def serve_s3(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "S3_", "R2_", "WEKA_")):
            monkeypatch.delenv(name)
    keys = tmp_path / "credentials"
    keys.write_text("[default]\naws_access_key_id = dummy\naws_secret_access_key = hunter2\n")
    monkeypatch.setattr(io, "_wait_before_retry", lambda attempt: None)
    monkeypatch.setattr("cached_path.common.CACHE_DIRECTORY", tmp_path / "downloads")
    with serve(mock := S3(), with_headers=True) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setenv("WEKA_ENDPOINT_URL", url)
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "absent"))
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        _forget_clients()
        try:
            yield mock
        finally:
            _forget_clients()


def _forget_clients():
    io._get_s3_client.cache_clear()
    _get_s3_resource_client.cache_clear()
