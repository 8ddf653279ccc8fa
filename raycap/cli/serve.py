"""The command that puts a model behind a web page and an HTTP interface."""

from typing import Annotated

import typer
from typer import Argument, Option

from raycap.cli.options import Address

commands = typer.Typer()


@commands.command()
def serve(
    model: Annotated[
        str,
        Argument(
            help="A run folder, its model/ folder, or a Hugging Face repository (owner/name)."
        ),
    ],
    port: Annotated[int, Option(min=0, max=65535, help="HTTP port. 0 picks a free one.")] = 8000,
    host: Annotated[
        str, Option(help="Address to listen on. 0.0.0.0 opens it to the network.")
    ] = "127.0.0.1",
    batch_size: Annotated[
        int | None, Option(help="Maximum requests per batch. 1 turns batching off. Default: 16.")
    ] = None,
    max_requests: Annotated[
        int | None, Option(help="Maximum requests running or queued. More get a 503. Default: 64.")
    ] = None,
    max_upload_mb: Annotated[
        float | None, Option(help="Maximum size of an uploaded image, in MB. Default: 20.")
    ] = None,
    address: Address = None,
) -> None:
    """Serve a model as a web page and an HTTP API.

    Runs on Ray Serve until Ctrl-C. POST an image to /caption, or open the page. There is no
    authentication and no TLS.
    """
    from raycap.commands.serve import serve
    from raycap.web.server.options import ServerOptions

    limits = {
        "batch_size": batch_size,
        "max_requests": max_requests,
        "max_upload_mb": max_upload_mb,
    }
    given = {name: value for name, value in limits.items() if value is not None}
    serve(ServerOptions.checked({"model": model} | given, "serve"), host, port, address)
