"""The server as a Ray Serve application. A Serve config imports `application` from here."""

import logging
from typing import Any

import ray
from ray import serve
from ray.serve.config import BackpressureConfig

from raycap.runtime.internals import serve_http_address
from raycap.web.server.access import lacks_token, new_token, token_notice
from raycap.web.server.schema import ServerOptions

# Serve's own limits lie beyond the application's, so that the page and the health route still
# reach a replica whose model and uploads are fully booked.
_SPARE_REQUESTS = 64


@serve.ingress()
class Replica:
    def __init__(self, options: ServerOptions, spare_token: str) -> None:
        """All replicas get one `spare_token`. Only they can tell whether Serve's host needs it."""
        # Imported here, so that the task that only builds the application need not load torch.
        import torch

        from raycap.web.server.app import create_app
        from raycap.web.server.service import Service

        # `ray up` sets OMP_NUM_THREADS=1 for the whole node, and Ray then leaves it so.
        torch.set_num_threads(max(int(_assigned_cpus()), 1))
        host, port = serve_http_address() or (None, "PORT")
        if lacks_token(options, host):
            options = options.model_copy(update={"token": spare_token})
            logging.getLogger("ray.serve").warning(token_notice(spare_token, f"http://HOST:{port}"))
        # Ray does not hide the node's GPUs from an actor that asked for none.
        self._app = create_app(Service(options, None if ray.get_gpu_ids() else "cpu"))

    def __serve_build_asgi_app__(self) -> Any:
        return self._app


def _assigned_cpus() -> float:
    return float(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))


def application(args: dict[str, Any]) -> serve.Application:
    options = ServerOptions.checked(args, "args")
    return deployment(options).bind(options, new_token())


def deployment(options: ServerOptions) -> serve.Deployment:
    most = options.max_requests + options.max_uploads + _SPARE_REQUESTS
    return serve.deployment(
        Replica,
        name="captioner",
        max_ongoing_requests=most,
        max_queued_requests=most,
        backpressure_config=BackpressureConfig(retry_after_s=1),
        max_constructor_retry_count=3,
    )
