"""A loopback HTTP server with scripted fault injection, and a dataset plugin that downloads from it."""

import hashlib
import shutil
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PLUGIN_TEMPLATE = """
from semibreve import Archive, Clip, Corpus

class Served(Corpus):
    title, folders, sizes, sample_rate, clip_seconds = "Served", ["Served"], {{1: 15, 2: 15}}, 8000, 0.25
    archive = Archive({url!r}, {checksum!r})

    def clips(self, root):
        for label in ("high", "low", "middle"):
            yield from (Clip(root / label / f"{{take}}.wav", label, fold=take % 2 + 1) for take in range(10))
"""


def make_zip_archive(directory):
    return Path(shutil.make_archive(str(directory), "zip", directory.parent, directory.name)).read_bytes()


class ScriptedHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.user_agents.append(self.headers["User-Agent"])
        action = server.script.pop(0) if server.script else None
        if isinstance(action, int):
            self.send_error(action)
            return
        if action == "html page":
            self.send_response(200)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.end_headers()
            self.wfile.write(b"\n<p>This item has moved.</p>")
            return
        start = 0 if action == "ignore range" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        if start >= len(server.content):
            self.send_error(416)
            return
        body = b"" if action == "redirect" else server.content[start:]
        self.send_response(302 if action == "redirect" else 206 if start else 200)
        self.send_header("Location", "/moved")
        if action == "wrong content type":
            self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        body = body[:8192] if action == "disconnect" else body
        with suppress(ConnectionError):
            for offset in range(0, len(body), 8192):
                server.sent_bytes += self.wfile.write(body[offset : offset + 8192])
                if action == "slow":
                    time.sleep(0.05)

    def log_message(self, *_):
        pass


@contextmanager
def serve_bytes(content, script=()):
    """Serve `content`. Each item of `script` is the HTTP status code or the fault for one request, in order."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.content = content
        server.script = list(script)
        server.sent_bytes = 0
        server.user_agents = []
        server.url = f"http://127.0.0.1:{server.server_port}/archive"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def serve_corpus(content, script=(), checksum=None):
    with serve_bytes(content, script) as server:
        Path("datasets").mkdir(exist_ok=True)
        checksum = checksum or f"sha256:{hashlib.sha256(content).hexdigest()}"
        Path("datasets/served.py").write_text(PLUGIN_TEMPLATE.format(url=server.url, checksum=checksum))
        yield server
