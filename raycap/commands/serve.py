"""`raycap serve`: one replica of the server on Ray Serve, until the command is ended."""

import logging
import socket
import time

import platformdirs

from raycap.errors import RaycapError
from raycap.progress import say
from raycap.runtime import Cluster, Pool
from raycap.runtime.compat import serve_http_address
from raycap.runtime.shared_disk import require_shared
from raycap.storage import Location
from raycap.web.server.hosts import host_name, is_loopback
from raycap.web.server.options import ServerOptions

_APPLICATION = "raycap"
# These modes of Serve listen on every interface, whatever the host.
_PLAIN_PROXY = {"RAY_SERVE_ENABLE_HA_PROXY": "0", "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0"}


def serve(options: ServerOptions, host: str, port: int, address: str | None) -> None:
    log = Location.of(platformdirs.user_log_path("raycap") / "serve.log")
    # The machine's own name may stand for a loopback address.
    options = options.model_copy(update={"allow_host": (*options.allow_host, *_own_name(host))})
    with Cluster(address, log) as cluster:
        if cluster.is_own:
            host, port = _free_address(host, port)
        elif not port:
            raise RaycapError("--port 0: raycap cannot find a free port on a cluster. Name one.")
        model, local_files = _checked_model(options.model, options.prompt)
        pool = _start(cluster, local_files)
        url = _deploy(options.model_copy(update={"model": model}), host, port, cluster, pool)
        where = "" if cluster.is_own else " on the cluster's head node"
        say(f"Serving at {url}{where}. Ctrl-C ends it.")
        while True:
            time.sleep(1)


def _own_name(host: str) -> list[str]:
    name = host_name(host)
    return [name] if name and not is_loopback(name) else []


def _free_address(host: str, port: int) -> tuple[str, int]:
    """Serve would share a port with another server of its kind, and say nothing."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        with socket.create_server(address, family=family) as probe:
            return probe.getsockname()[:2]
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise RaycapError(
            f"{host}:{port}: cannot listen there: {cause}. Choose another --port or --host."
        ) from error


def _checked_model(model: str, prompt: str | None) -> tuple[str, list[Location]]:
    """Its name for a replica, which has a working folder of its own, and what that must see."""
    from raycap.models.loading import (
        find_model,
        is_downloaded,
        is_on_hub,
        is_pretrained,
        load_model,
    )

    loaded = load_model(model, "cpu")  # A damaged model fails here, before Ray starts.
    loaded.model.check_settings(loaded.tuned.updated(prompt=prompt))
    if is_on_hub(model):
        return f"hf://{model.removeprefix('hf://')}", []
    if is_pretrained(model):
        place = Location.of(model)
        return str(place), [place / "config.json"] if place.is_local else []
    if is_downloaded(model):  # A run in training: the replica takes its best epoch itself.
        place = Location.of(model)
        return str(place), [place] if place.is_local else []
    folder = find_model(model)
    return str(folder.place), [folder.description] if folder.place.is_local else []


def _start(cluster: Cluster, local_files: list[Location]) -> Pool:
    """What the replica asks for. Ray gives torch a thread for each CPU."""
    if cluster.is_own:
        from raycap.runtime.embedded import environment

        cluster.enter_context(environment(_PLAIN_PROXY))
        capacity = cluster.start()
    else:
        capacity = cluster.capacity()  # Unlike `start`, it lets the log stay on this machine.
        require_shared(local_files)
    cpus = capacity.cpus if cluster.is_own else 1
    return Pool(1, cpus, min(capacity.gpus, 1), cpus)


def _deploy(options: ServerOptions, host: str, port: int, cluster: Cluster, pool: Pool) -> str:
    """Returns the page's URL. When `cluster` closes, it is left as it was found."""
    from ray import serve
    from ray.exceptions import RayError

    from raycap.web.server.deployment import deployment

    logging.getLogger("ray.serve").handlers = logging.getLogger("ray").handlers
    running = serve_http_address()
    if running and _APPLICATION in serve.status().applications:
        raise RaycapError(
            f"{cluster.address}: already serves an application named {_APPLICATION}. "
            "End that first."
        )
    if running:  # Its proxies stay where they are.
        host, port = running
    if not cluster.is_own:
        cluster.callback(_withdraw, stop_serve=not running)
    resources = {"num_cpus": pool.cpus, "num_gpus": pool.gpus}
    application = deployment(options).options(ray_actor_options=resources).bind(options)
    try:
        if not running:
            serve.start("HeadOnly", {"host": host, "port": port})
        with cluster.needing(pool):
            serve.run(application, name=_APPLICATION)
    except (RuntimeError, TimeoutError, serve.exceptions.RayServeException, RayError) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise RaycapError(f"Ray Serve could not start the server: {cause}") from error
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _withdraw(stop_serve: bool) -> None:
    from ray import serve

    if _APPLICATION in serve.status().applications:
        serve.delete(_APPLICATION)
    if stop_serve and not serve.status().applications:
        serve.shutdown()
