"""A hub on loopback, with as much of the real one's protocol as `huggingface_hub` needs, and its faults."""

import hashlib
import json
import re
import ssl
import subprocess
import threading
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40
OLD_COMMIT = "b" * 40
REVISIONS = {"main": COMMIT, "v1": OLD_COMMIT, COMMIT: COMMIT, OLD_COMMIT: OLD_COMMIT}


class LoopbackServer(ThreadingHTTPServer):
    """`answer(request)` gives a status, headers and a body. Every request is kept in `log`."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.log = []
        self.sent = 0

    def use_tls(self, folder):
        """Call this before the server starts. Returns its self-signed certificate."""
        certificate, key = folder / "certificate.pem", folder / "key.pem"
        command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=hub"
        names = ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run([*command.split(), *names, "-keyout", key, "-out", certificate], check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = self.url.replace("http:", "https:")
        return certificate

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # Clients hang up on purpose.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.log.append((self.command, self.path, dict(self.headers)))
        status, headers, body = self.server.answer(self)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        for start in range(0, len(body) if self.command != "HEAD" else 0, 1 << 16):
            self.server.sent += self.wfile.write(body[start : start + (1 << 16)])
        self.close_connection = int(headers.get("Content-Length", len(body))) > len(body) > 0

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@lru_cache(maxsize=4)
def _etag(data):
    return f'"{hashlib.sha256(data).hexdigest()}"'


def ranged(request, data, headers=None):
    headers = {"ETag": _etag(data), "Accept-Ranges": "bytes"} | (headers or {})
    wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    if not wanted:
        return 200, headers, data
    start, end = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
    if start >= len(data):
        return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
    return 206, headers | {"Content-Range": f"bytes {start}-{end}/{len(data)}"}, data[start : end + 1]


def no_authorities(folder):
    """Settings under which a client trusts no certificate, and so spends no time on loading the system's."""
    return {"SSL_CERT_FILE": "", "SSL_CERT_DIR": str(folder)}


class Hub(LoopbackServer):
    def __init__(self, home):
        super().__init__()
        self.repos = {}
        self.gated = set()
        self.cards = {}
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1,localhost",
            **no_authorities(home),
        }

    def publish(self, repo, folder, commit=COMMIT):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.repos[repo, commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    def downloads(self):
        return [path.rpartition("/")[2] for method, path, _ in self.log if method == "GET" and "/resolve/" in path]

    def answer(self, request):
        path = unquote(urlsplit(request.path).path).removeprefix(urlsplit(self.url).path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?()", path)
        match = listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        repo, revision, name = match.groups() if match else ("", "", "")
        commit = REVISIONS.get(revision or "main")
        if (repo, COMMIT) not in self.repos:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (repo, commit) not in self.repos:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.repos[repo, commit]
        if listing:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            info = {"id": repo, "sha": commit, "siblings": siblings, "cardData": self.cards.get(repo)}
            return 200, {}, json.dumps(info).encode()
        if repo in self.gated and request.headers.get("Authorization") != "Bearer secret":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return self.send_file(request, files[name], {"X-Repo-Commit": commit})

    def send_file(self, request, data, headers):
        return ranged(request, data, headers)
