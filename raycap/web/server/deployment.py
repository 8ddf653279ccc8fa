"""The server as a Ray Serve application. A Serve config imports `application` from here."""

from typing import Any

import ray
from ray import serve
from ray.serve.config import BackpressureConfig

from raycap.runtime.internals import serve_http_address
from raycap.web.server.schema import ServerOptions

# Serve's own limits lie beyond the application's, so that the page and the health route still
# reach a replica whose model and uploads are fully booked.
_SPARE_REQUESTS = 64


@serve.ingress()
class Replica:
    def __init__(self, options: ServerOptions) -> None:
        # Imported here, so that the task that only builds the application need not load torch.
        import torch

        from raycap.web.server.app import create_app
        from raycap.web.server.service import Service

        # `ray up` sets OMP_NUM_THREADS=1 for the whole node, and Ray then leaves it so.
        torch.set_num_threads(max(int(_assigned_cpus()), 1))
        # Ray does not hide the node's GPUs from an actor that asked for none.
        service = Service(options, None if ray.get_gpu_ids() else "cpu")
        address = serve_http_address()
        self._app = create_app(service, address[0]) if address else create_app(service)

    def __serve_build_asgi_app__(self) -> Any:
        return self._app


def _assigned_cpus() -> float:
    return float(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))


def application(args: dict[str, Any]) -> serve.Application:
    options = ServerOptions.checked(args, "args")
    return deployment(options).bind(options)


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
