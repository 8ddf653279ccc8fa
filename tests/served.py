"""The stored tiny models, and the server's application on a local port without Ray."""

import contextlib
import io
import shutil
import socket
import threading
from pathlib import Path

import numpy as np
import uvicorn
from PIL import Image

from raycap.web.server.app import create_app
from raycap.web.server.schema import ServerOptions
from raycap.web.server.service import Service

V1 = Path(__file__).parent / "stored" / "v1"


def tiny_model(name, folder):
    shutil.copytree(V1 / name, folder)
    shutil.copytree(V1 / "encoder", folder / "encoder")
    return folder


def noise(seed, shape=(40, 56, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def png(array):
    file = io.BytesIO()
    Image.fromarray(array).save(file, "PNG")
    return file.getvalue()


def drop(page, files=(), items=()):
    """As from outside the browser: a script's own events cannot hold a folder."""
    data = {"files": list(map(str, files)), "items": list(items), "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 200, "y": 300, "data": data})


@contextlib.contextmanager
def stalled_uploads(url, count, content=b""):
    """Yields sockets that have sent the start of a form, and send no more."""
    host, port = url.removeprefix("http://").split(":")
    start = (
        b"POST /caption HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n"
        b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
        b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    ) % (len(content) + 1000)
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(socket.create_connection((host, port))) for _ in range(count)]
        for link in links:
            link.sendall(start + content)
        yield links


@contextlib.contextmanager
def unanswered(url, path, headers=""):
    """A client that asks for `path`, and hangs up when the block ends."""
    with socket.create_connection(url.removeprefix("http://").split(":")) as link:
        link.sendall(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n".encode())
        yield


@contextlib.contextmanager
def serving(model, **options):
    """Yields the URL and the service."""
    service = Service(ServerOptions(model=str(model), **options), "cpu")
    server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", service
        finally:
            server.should_exit = True
            thread.join()
