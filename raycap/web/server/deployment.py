"""The server as a Ray Serve application. A Serve config imports `application` from here."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import ray
from ray import serve
from ray.serve.config import BackpressureConfig

from raycap.runtime.compat import bind_replica_grpc, serve_http_address
from raycap.web.server.options import ServerOptions

if TYPE_CHECKING:
    from fastapi import FastAPI

    from raycap.models.outputs import Hypothesis
    from raycap.web.server.engine import CaptionJob

# Serve's own limits lie beyond the application's, so that the page and the health route still
# reach a replica whose model and uploads are fully booked.
_SPARE_REQUESTS = 64
_LOOPBACK = {"127.0.0.1": "127.0.0.1:0", "::1": "[::1]:0"}


@serve.ingress()
class Replica:
    def __init__(self, options: ServerOptions) -> None:
        # Here, so that the task that only builds the application need not load torch.
        import torch

        from raycap.web.server.engine import Engine

        # Ray sets it to the actor's CPUs, but a forked worker had imported torch by then.
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", torch.get_num_threads())))
        if address := _LOOPBACK.get(ray.util.get_node_ip_address()):
            bind_replica_grpc(address)
        # Ray does not hide the node's GPUs from an actor that asked for none.
        device = None if ray.get_gpu_ids() else "cpu"
        self._options, self._engine = options, Engine.load(options.model, device, options.prompt)
        self._thread = ThreadPoolExecutor(1, "model")
        self._run.set_max_batch_size(options.batch_size)  # type: ignore[attr-defined]

    def __serve_build_asgi_app__(self) -> "FastAPI":
        from raycap.web.server.app import create_app

        host, _ = serve_http_address() or (None, None)
        return create_app(self._engine, self._run, self._options, host or "")

    # No waiting: a batch is whatever came while the model was busy, so a lone client loses nothing.
    @serve.batch(max_batch_size=1, batch_wait_timeout_s=0)
    async def _run(self, jobs: "list[CaptionJob]") -> "list[list[Hypothesis] | Exception]":
        return await asyncio.wrap_future(self._thread.submit(self._engine.run, jobs))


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
