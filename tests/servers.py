"""Servers on loopback: S3, a proxy that breaks it on demand, and a web server."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3

KEY_ID, SECRET = "raycap-test-key", "raycap-test-secret-that-no-file-may-hold"
_MINIO = Path(__file__).parents[1] / ".tools/bin/minio"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=600, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(pause)
    return found


def aws_environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
    }


def s3_client(endpoint):
    return boto3.client(
        "s3", "us-east-1", None, False, None, endpoint, KEY_ID, aws_secret_access_key=SECRET
    )


def new_bucket(endpoint):
    s3_client(endpoint).create_bucket(Bucket=(name := f"bucket-{uuid.uuid4().hex[:8]}"))
    return f"s3://{name}"


@contextlib.contextmanager
def moto():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    finally:
        server.stop()


def minio_program():
    program = _MINIO if _MINIO.exists() else shutil.which("minio")
    assert program, "MinIO is not installed. `make test-all` installs it."
    return program


@contextlib.contextmanager
def minio(folder):
    address = f"127.0.0.1:{free_port()}"
    settings = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
    settings |= {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET}
    command = [minio_program(), "server", "--quiet", "--address", address, folder / "data"]
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL)

    def is_ready():
        with contextlib.suppress(OSError), contextlib.closing(_connect(address)) as connection:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200

    try:
        wait_until(is_ready, 60)
        yield f"http://{address}"
    finally:
        server.kill()
        server.wait()


class Server(ThreadingHTTPServer):
    """Answers with `respond(request)`, unless `fault(request)` names a way to fail."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.fault, self.seen = respond, lambda request: None, []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up early, as they may."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.command, self.path))
        fault = self.server.fault(self)
        self.close_connection = fault in ("down", "cut", "lost reply")
        if fault == "down":
            return
        status, headers, body = (503, {}, b"") if fault == "busy" else self.server.respond(self)
        if fault == "lost reply":
            return
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 3] if fault == "cut" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def log_message(self, *_):
        pass


def _connect(address):
    return http.client.HTTPConnection(address.removeprefix("http://"))


def proxy_to(endpoint):
    def respond(request):
        sent = {name: value for name, value in request.headers.items() if name != "Expect"}
        with contextlib.closing(_connect(endpoint)) as connection:
            connection.request(request.command, request.path, request.body, sent)
            reply = connection.getresponse()
            headers = {name.title(): value for name, value in reply.getheaders()}
            for name in ("Transfer-Encoding", "Connection"):
                headers.pop(name, None)
            return reply.status, headers, reply.read()

    return Server(respond)


def file_reply(request, content, ranges=True):
    headers = {"ETag": f'"{hash(content)}"'}
    if not (ranges and (wanted := request.headers.get("Range"))):
        return 200, headers, content
    first, last = wanted.removeprefix("bytes=").split("-")
    part = content[int(first) : int(last) + 1 if last else None]
    span = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
    return 206, headers | {"Content-Range": span}, part


def use_hub(monkeypatch, url):
    """As HF_ENDPOINT would, had it been set before the import."""
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
    for name, value in settings.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
