"""An HTTP server on loopback, for the mocks of a cloud service."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve(answer, *, with_headers=False):
    """Gives its URL. `answer(method, path, body)` returns a status, a body and any headers.

    If `with_headers` is set, `answer` also gets the request's headers.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            extra = [self.headers] if with_headers else []
            status, reply, *headers = answer(self.command, self.path, body, *extra)
            self.send_response(status)
            for name, value in {"Content-Length": len(reply), **dict(*headers)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else reply)

        def handle(self):
            with suppress(ConnectionError):  # Tests kill their clients.
                super().handle()

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result
