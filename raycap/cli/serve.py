"""`raycap serve`: the server in this process, or as one replica on a cluster's Ray Serve."""

import logging
import signal
import socket
import sys
import time
from typing import Annotated

import platformdirs
import typer
from typer import Option

from raycap.cli.options import Address, Model, Prompt
from raycap.errors import RaycapError
from raycap.progress import say
from raycap.runtime import Cluster, Pool
from raycap.runtime.internals import serve_http_address
from raycap.runtime.nodes import require_shared
from raycap.storage import Location
from raycap.web.server.schema import TOKEN_VARIABLE, ServerOptions

_APPLICATION = "raycap"
_SECONDS_TO_FINISH = 10  # For the requests in progress, when the command is ended.
_SECONDS_TO_KEEP_ALIVE = 90  # As Ray Serve: longer than a proxy keeps an idle connection.


def serve(
    context: typer.Context,
    model: Model,
    port: Annotated[int, Option(min=0, max=65535, help="HTTP port. 0 picks a free one.")] = 8000,
    host: Annotated[str, Option(help="Where to listen. 0.0.0.0 is the network.")] = "127.0.0.1",
    batch_size: Annotated[int | None, Option(help="Requests per batch. Default: 16.")] = None,
    max_requests: Annotated[int | None, Option(help="More at once get a 503. Default: 64.")] = None,
    max_upload_mb: Annotated[float | None, Option(help="Largest image. Default: 20.")] = None,
    max_seconds: Annotated[
        float | None,
        Option(help="Limit of a constrained or widened search. Default: 10, or 60 for a vlm."),
    ] = None,
    token: Annotated[
        str | None,
        Option(help=f"Require this token. Default: ${TOKEN_VARIABLE}, or off loopback a new one."),
    ] = None,
    prompt: Prompt = None,
    address: Address = None,
    allow_host: Annotated[
        list[str] | None,
        Option(help="Also answer to this name, behind a proxy. Repeatable.", metavar="NAME"),
    ] = None,
) -> None:
    """Serve a model as a web page and an HTTP API.

    Runs until Ctrl-C, in this process or on a cluster's Ray Serve. POST an image to /caption, or
    open the page. Off loopback it requires a token. There is no TLS.
    """
    flags = {name: context.params[name] for name in ServerOptions.model_fields}
    options = ServerOptions.checked({k: x for k, x in flags.items() if x is not None}, "serve")
    cluster = Cluster(address, Location.of(platformdirs.user_log_path("raycap") / "serve.log"))
    if cluster.is_own:
        _serve_here(options, host, port)
    else:
        with cluster:
            _serve_on(cluster, options, host, port)


def _serve_here(options: ServerOptions, host: str, port: int) -> None:
    with _listen(host, port) as listener:
        import uvicorn

        from raycap.web.server.app import create_app
        from raycap.web.server.service import Service

        address: tuple[str, int] = listener.getsockname()[:2]
        options, notice = _with_token(options, host, _link(*address, socket.gethostname()))
        config = uvicorn.Config(
            create_app(Service(options)),
            log_config=None,
            timeout_keep_alive=_SECONDS_TO_KEEP_ALIVE,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        # uvicorn shuts down first, and then passes the signal on to this handler.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        say(f"Serving at {_url(*address)}. Ctrl-C ends it.{notice}")
        uvicorn.Server(config).run([listener])


def _with_token(options: ServerOptions, host: str | None, url: str) -> tuple[ServerOptions, str]:
    """The options with a new token if `host` needs one, and the line that then tells the user."""
    from raycap.web.server.access import lacks_token, new_token, token_notice

    if not lacks_token(options, host):
        return options, ""
    token = new_token()
    return options.model_copy(update={"token": token}), f"\n{token_notice(token, url)}"


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)  # IPv4 first.
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise RaycapError(
            f"{host}:{port}: cannot listen there: {cause}. Choose another --port or --host."
        ) from error


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _link(host: str, port: int, machine: str) -> str:
    """A URL for other machines, where 0.0.0.0 leads nowhere."""
    return _url(machine if host in ("0.0.0.0", "::") else host, port)


def _serve_on(cluster: Cluster, options: ServerOptions, host: str, port: int) -> None:
    """When `cluster` closes, it is left as it was found."""
    if not port:
        raise RaycapError("--port 0: raycap cannot find a free port on a cluster. Name one.")
    model, local_files = _checked_model(options.model, options.prompt)
    gpus = min(cluster.capacity().gpus, 1)  # Unlike `start`, it lets the log stay on this machine.
    require_shared(local_files)

    from ray import serve
    from ray.exceptions import RayError

    from raycap.web.server.access import new_token
    from raycap.web.server.deployment import deployment

    logging.getLogger("ray.serve").handlers = logging.getLogger("ray").handlers
    status = serve.status()
    if _APPLICATION in status.applications:
        raise RaycapError(
            f"{cluster.address}: already serves an application named {_APPLICATION}. "
            "End that first."
        )
    was_running = bool(status.proxies or status.applications)
    cluster.callback(_withdraw, stop_serve=not was_running)
    options = options.model_copy(update={"model": model})
    replica = deployment(options).options(ray_actor_options={"num_cpus": 1, "num_gpus": gpus})
    try:
        if not was_running:
            serve.start("HeadOnly", {"host": host, "port": port})
        # A Serve that was running keeps its address, whatever --host and --port say.
        address = serve_http_address()
        url = _url(*address) if address else "http://HOST:PORT"
        link = _link(*address, "HOST") if address else url
        options, notice = _with_token(options, address[0] if address else None, link)
        with cluster.needing(Pool(1, 1, gpus, 1)):
            serve.run(replica.bind(options, new_token()), name=_APPLICATION)
    except (RuntimeError, TimeoutError, serve.exceptions.RayServeException, RayError) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise RaycapError(f"Ray Serve could not start the server: {cause}") from error
    say(f"Serving at {url} on the cluster's head node. Ctrl-C ends it.{notice}")
    while True:
        time.sleep(1)


def _checked_model(model: str, prompt: str | None) -> tuple[str, list[Location]]:
    """The model's name for a replica, which has another working folder, and the files it needs."""
    from raycap.captioner import load_engine
    from raycap.models.hub import is_on_hub
    from raycap.runs.loading import find_model, is_downloaded, is_pretrained

    load_engine([model], "cpu").settings(prompt=prompt)  # A mistake shows before Ray is joined.
    if is_on_hub(model):
        return f"hf://{model.removeprefix('hf://')}", []
    place = Location.of(model)
    if is_pretrained(model):
        needed = place / "config.json"
    elif is_downloaded(model):  # A run in training: the replica takes its best epoch itself.
        needed = place
    else:
        folder = find_model(model)
        place, needed = folder.place, folder.description
    return str(place), [needed] if place.is_local else []


def _withdraw(stop_serve: bool) -> None:
    from ray import serve

    if _APPLICATION in serve.status().applications:
        serve.delete(_APPLICATION)
    if stop_serve and not serve.status().applications:
        serve.shutdown()
