"""On loopback: a proxy that fails requests, and a stand-in for Google Cloud Storage."""

import json
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import formatdate
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import httpx
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.session import Session


def _body(request):
    if request.headers["Transfer-Encoding"] != "chunked":
        return request.rfile.read(int(request.headers["Content-Length"] or 0))
    body = b""
    while chunk := request.rfile.read(int(request.rfile.readline(), 16) + 2)[:-2]:
        body += chunk
    return body


@contextmanager
def _listening(respond):
    """`respond(request, body)` gives a status, headers and a body. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def answer(self):
            status, headers, body = respond(self, _body(self))
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command != "HEAD" else b"")

        def handle(self):
            with suppress(ConnectionError):  # the client was killed
                super().handle()

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Spell:
    """Once a request with this word in its path comes, all such fail for so many seconds."""

    def __init__(self, method, word, seconds):
        self.method, self.word, self.seconds, self.end = method, word, seconds, None

    def __call__(self, method, path):
        if method != self.method or self.word not in path:
            return False
        self.end = self.end or time.monotonic() + self.seconds
        return time.monotonic() < self.end


def _sign_without(header, request, body):
    again = AWSRequest(request.command, f"http://{request.headers['Host']}{request.path}", data=body)
    S3SigV4Auth(Session().get_credentials(), "s3", "us-east-1").add_auth(again)
    for name in (header, *again.headers):
        del request.headers[name]
    for name, value in again.headers.items():
        request.headers[name] = value


@contextmanager
def failing_proxy(uri_of, fails, dropped_header="", landed=lambda: None):
    """In front of an S3 server: 503 where `fails(method, path)`. Gives a function from a name to its URI."""
    upstream = re.search(r"endpoint_override=([^&]+)", uri_of(""))[1]

    def respond(request, body):
        if fails(request.command, request.path):
            return 503, {}, b""
        if dropped_header in request.headers:
            _sign_without(dropped_header, request, body)
        connection = HTTPConnection(upstream)
        is_chunked = "Transfer-Encoding" in request.headers
        connection.request(request.command, request.path, body, request.headers, encode_chunked=is_chunked)
        with connection.getresponse() as answer:
            headers = {name: value for name, value in answer.getheaders() if name != "Transfer-Encoding"}
            landed()
            return answer.status, headers, answer.read()

    with _listening(respond) as address:
        yield lambda name: uri_of(name).replace(upstream, address)


class Gcs:
    """What Arrow uses of the JSON API, and obstore of the XML one. Folders are only prefixes of names."""

    def __init__(self):
        self.objects, self._uploads, self._times, self._generations = {}, {}, {}, {}
        self._spell = Spell("", "", 0)

    def _described(self, name):
        time = self._times[name]
        return {"bucket": "bucket", "name": name, "size": str(len(self.objects[name])), "updated": time}

    def _list(self, prefix, delimiter):
        names = [name for name in sorted(self.objects) if name.startswith(prefix)]
        deeper = {name for name in names if delimiter and "/" in name[len(prefix) : -1]}
        return {
            "items": [self._described(name) for name in names if name not in deeper],
            "prefixes": sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper}),
        }

    def _upload(self, request, name, body):
        if request.command == "POST":
            self._uploads[name] = b""
            return 200, {"Location": f"http://{request.headers['Host']}/upload?name={quote(name)}"}, {}
        self._uploads[name] += body
        if request.headers["Content-Range"].endswith("/*"):
            return 308, {"Range": f"bytes=0-{len(self._uploads[name]) - 1}"}, {}
        self._store(name, self._uploads.pop(name))
        return 200, {}, self._described(name)

    def _store(self, name, content):
        self.objects[name] = content
        self._times[name] = datetime.now(UTC).isoformat()
        self._generations[name] = str(time.time_ns())

    def _xml(self, request, name, body):
        generation = self._generations[name] if name in self.objects else "0"
        if request.headers.get("x-goog-if-generation-match", generation) != generation:
            return 412, {}, b""
        if request.command == "PUT":
            self._store(name, body)
        if name not in self.objects:
            return 404, {}, b""
        headers = {
            "ETag": '"any"',
            "x-goog-generation": self._generations[name],
            "Last-Modified": formatdate(usegmt=True),
        }
        if request.command == "DELETE":
            del self.objects[name]
        return 200, headers, self.objects[name] if request.command == "GET" else b""

    def _route(self, request, body):
        address = urlsplit(request.path)
        query, name = dict(parse_qsl(address.query)), unquote(address.path.partition("/o/")[2])
        if address.path == "/fail":
            self._spell = Spell(**json.loads(body))
            return 200, {}, {}
        if self._spell(request.command, request.path):
            return 503, {}, {}
        if address.path.startswith("/bucket/"):
            return self._xml(request, unquote(address.path.removeprefix("/bucket/")), body)
        if address.path.startswith("/upload"):
            return self._upload(request, query["name"], body)
        if address.path.endswith("/b/bucket"):
            return 200, {}, {"name": "bucket"}
        if not name:
            return 200, {}, self._list(query.get("prefix", ""), query.get("delimiter"))
        if name not in self.objects:
            return 404, {}, {}
        if request.command == "DELETE":
            del self.objects[name]
            return 200, {}, {}
        if query.get("alt") != "media":
            return 200, {}, self._described(name)
        start = int(re.search(r"\d+", request.headers["Range"] or "0")[0])
        return 200, {}, self.objects[name][start:]

    def respond(self, request, body):
        status, headers, content = self._route(request, body)
        return status, headers, content if isinstance(content, bytes) else json.dumps(content).encode()


@contextmanager
def gcs():
    """Gives a function from a name to its URI, and one that takes a `Spell`'s arguments.

    It needs a process of its own: Arrow holds the GIL while it opens a download.
    """
    with subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        address = server.stdout.readline().decode().strip()
        yield (
            lambda name: f"gs://anonymous@bucket/{name}?scheme=http&endpoint_override={address}",
            lambda **spell: httpx.post(f"http://{address}/fail", json=spell, trust_env=False),
        )


if __name__ == "__main__":
    with _listening(Gcs().respond) as own_address:
        print(own_address, flush=True)
        sys.stdin.read()
