"""A loopback proxy behind which a real server seems to be swapped for another model."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from steerline.wire import FINGERPRINT

OTHER = "another-model"  # its fingerprint, and how each of its replies begins


@contextmanager
def swapping_proxy(url, path, after):
    """The first model answers `after` requests to `path`, whose bodies are kept as `answered`."""
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with lock:
                swapped = len(proxy.answered) >= after
                if self.path == path and not swapped:
                    proxy.answered.append(json.loads(body))
            kind = {"Content-Type": self.headers["Content-Type"]}
            reply = http.request(self.command, self.path, content=body, headers=kind)
            content, fingerprint = reply.content, reply.headers[FINGERPRINT]
            if swapped:
                content = content.replace(fingerprint.encode(), OTHER.encode())
                content = content.replace(b'"text":"', f'"text":"{OTHER}'.encode())
            self.send_response(reply.status_code)
            self.send_header(FINGERPRINT, OTHER if swapped else fingerprint)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = forward

        def log_message(self, *_):
            pass

    with (
        httpx.Client(base_url=url, timeout=120) as http,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy,
    ):
        proxy.url, proxy.answered = f"http://127.0.0.1:{proxy.server_port}", []
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
