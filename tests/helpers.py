"""Subprocesses, servers on loopback, and interception of forward passes."""

import os
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


def run_python(code, *args, check=True, **environment):
    """Run `code` in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, env=os.environ | environment)
    assert not check or result.returncode == 0, result.stderr
    return result


def intercept_batches(callback, set_attribute=setattr):
    """Call callback(batch, layers) before each forward pass of a vectorizer."""
    from skctx.engine import extraction

    def load_intercepted(*args, load_encoder=extraction.load_encoder):
        encoder = load_encoder(*args)

        def iter_hidden_states(batch, layers, token_indices=None):
            callback(batch, layers)
            return encoder.backend.iter_hidden_states(batch, layers, token_indices)

        return replace(
            encoder, backend=SimpleNamespace(layout=encoder.backend.layout, iter_hidden_states=iter_hidden_states)
        )

    set_attribute(extraction, "load_encoder", load_intercepted)


@contextmanager
def serve_http(get_response):
    """Yield a loopback server's URL and its requested paths. get_response(path) -> (status, headers, body)."""
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            status, headers, body = get_response(self.path)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requested_paths
        finally:
            server.shutdown()
