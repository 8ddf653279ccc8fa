"""The command that puts a model behind a web page and an HTTP interface."""

from typing import Annotated

import typer
from typer import Argument, Option

from raycap.cli.options import Address

commands = typer.Typer()


@commands.command()
def serve(
    model: Annotated[
        str, Argument(help="A run, its model/ folder, or a Hugging Face repository's id.")
    ],
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    host: Annotated[str, Option(help="0.0.0.0 opens it to the network.")] = "127.0.0.1",
    batch_size: Annotated[
        int | None, Option(help="The most requests in a batch. By default, 16.")
    ] = None,
    max_requests: Annotated[
        int | None, Option(help="Refuse more than these at once. By default, 64.")
    ] = None,
    max_upload_mb: Annotated[
        float | None, Option(help="Refuse larger uploads. By default, 20.")
    ] = None,
    address: Address = None,
) -> None:
    """Serve a web page and POST /caption, until Ctrl-C."""
    from raycap.commands.serve import serve
    from raycap.web.server.options import ServerOptions

    limits = {
        "batch_size": batch_size,
        "max_requests": max_requests,
        "max_upload_mb": max_upload_mb,
    }
    given = {name: value for name, value in limits.items() if value is not None}
    serve(ServerOptions.checked({"model": model} | given, "serve"), host, port, address)
