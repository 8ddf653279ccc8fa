"""Commands that use a model."""

from typing import Annotated, Literal

import typer
from typer import Argument, Option

from raycap.cli.options import (
    Address,
    Data,
    DataOptions,
    DecodingOptions,
    Json,
    Model,
    Out,
    Prompt,
    with_option_groups,
)
from raycap.cli.output import plain, print_json
from raycap.progress import say

commands = typer.Typer()

Sidecar = Annotated[
    Literal["txt", "xmp"] | None, Option(help="Write each caption to such a file beside its image.")
]
CopyTo = Annotated[
    str | None, Option(help="Copy the images here, with their captions embedded.", metavar="DIR")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace the captions that are there. Default: skip them.")
]


@commands.command()
@with_option_groups
def caption(
    model: Model,
    images: Annotated[list[str], Argument(help="Image files, folders of images, or shards.")],
    decoding: DecodingOptions,
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, help="Seed for --top-p.")] = None,
    n_best: Annotated[
        int | None,
        Option(min=1, max=100, help="Print up to this many captions, with their scores."),
    ] = None,
    others: Annotated[
        list[str] | None,
        Option("--with", help="Ensemble with this model. Repeatable.", metavar="MODEL"),
    ] = None,
    as_json: Json = False,
    out: Annotated[
        str | None,
        Option(
            help="Also write a table (.csv, .jsonl, .parquet), which resumes; or under any other "
            "name, COCO results.",
            metavar="FILE",
        ),
    ] = None,
    sidecar: Sidecar = None,
    copy_to: CopyTo = None,
    overwrite: Overwrite = False,
    min_confidence: Annotated[
        float | None, Option(min=0, max=1, help="Deliver no caption below this confidence.")
    ] = None,
    attention: Annotated[
        str | None, Option(help="Also draw attention maps into this folder.", metavar="DIR")
    ] = None,
) -> None:
    """Caption images with a trained model, or a pretrained one as it is.

    Prints one line per image: its name, a tab and the caption. A caption has a skeleton ("dog runs
    on grass") and attributes ("a brown", "the green"), each with its own gamma. Decoding options
    default to the values tuned for the model. Flat and vlm models write a caption in one pass,
    with --skeleton-beam.
    """
    from raycap.commands.caption import CaptionRequest, caption_all
    from raycap.data.samples import Problem
    from raycap.delivery import Delivery, DeliveryOptions

    failed = False
    request = CaptionRequest([model, *(others or [])], vars(decoding), n_best, seed, attention)
    with Delivery(DeliveryOptions(out, sidecar, copy_to, overwrite, min_confidence)) as delivery:
        for item in caption_all(request, images, delivery):
            if isinstance(item, Problem):
                say(f"Error: {item.where}: {item.cause}.")
                failed = True
            elif as_json:
                print_json(item.line)
            elif n_best:
                for one in item.line["n_best"]:
                    name = plain(item.line["image"])
                    print(f"{name}\t{plain(one['caption'])}\t{one['score']:.3f}", flush=True)
            else:
                print(f"{plain(item.line['image'])}\t{plain(item.line['caption'])}", flush=True)
    raise typer.Exit(int(failed))


@commands.command()
@with_option_groups
def deliver(
    captions: Data,
    options: DataOptions,
    sidecar: Sidecar = None,
    copy_to: CopyTo = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a dataset's captions to sidecar files, or into copies of its images.

    Needs no model. CAPTIONS is any dataset, such as a table from `raycap caption --out` or from the
    server's page that you have corrected.
    """
    from raycap.commands.deliver import deliver
    from raycap.delivery import Delivery, DeliveryOptions

    if not (sidecar or copy_to):
        raise typer.BadParameter("Give --sidecar txt, --sidecar xmp or --copy-to DIR.")
    failed = False
    with Delivery(DeliveryOptions(None, sidecar, copy_to, overwrite)) as delivery:
        for problem in deliver(captions, options.config().data, delivery):
            say(f"Error: {problem.where}: {problem.cause}.")
            failed = True
    print(f"Delivered the captions of {delivery.delivered:,} images")
    raise typer.Exit(int(failed))


@commands.command()
@with_option_groups
def caption_shards(
    model: Model,
    shards: Annotated[str, Argument(help="A folder, a glob, or a pattern like {000..127}.tar.")],
    out: Out,
    decoding: DecodingOptions,
    kind: Annotated[
        Literal["parquet", "jsonl"], Option("--format", help="Format of the output files.")
    ] = "parquet",
    workers: Annotated[int | None, Option(min=1, help="Default: one per GPU, or per CPU.")] = None,
    gpu: Annotated[bool | None, Option(help="Default: use GPUs if there are any.")] = None,
    address: Address = None,
) -> None:
    """Caption WebDataset shards in bulk, on Ray Data.

    Writes one file per shard. Repeat the command to resume. The decoding options are those of
    `raycap caption`, and default to the values tuned for the model.
    """
    from raycap.commands.caption_shards import caption_shards
    from raycap.config import ResourceConfig

    resources = ResourceConfig(encoders=workers, gpu=gpu)
    counts = caption_shards(model, shards, out, kind, vars(decoding), resources, address)
    if counts["failed"]:
        say(f"Warning: {counts['failed']:,} images got no caption. Their rows give the `error`.")
    print(f"{counts['captioned']:,} captions in {out}")
    raise typer.Exit(int(not counts["captioned"]))


@commands.command()
def serve(
    context: typer.Context,
    model: Model,
    port: Annotated[int, Option(min=0, max=65535, help="HTTP port. 0 picks a free one.")] = 8000,
    host: Annotated[str, Option(help="Where to listen. 0.0.0.0 is the network.")] = "127.0.0.1",
    batch_size: Annotated[int | None, Option(help="Requests per batch. Default: 16.")] = None,
    max_requests: Annotated[int | None, Option(help="More at once get a 503. Default: 64.")] = None,
    max_upload_mb: Annotated[float | None, Option(help="Largest image. Default: 20.")] = None,
    prompt: Prompt = None,
    address: Address = None,
    allow_host: Annotated[
        list[str] | None,
        Option(help="Also answer to this name, behind a proxy. Repeatable.", metavar="NAME"),
    ] = None,
) -> None:
    """Serve a model as a web page and an HTTP API.

    Runs on Ray Serve until Ctrl-C. POST an image to /caption, or open the page. There is no
    authentication and no TLS.
    """
    from raycap.commands.serve import serve
    from raycap.web.server.options import ServerOptions

    flags = ServerOptions.model_fields
    given = {k: x for k, x in context.params.items() if k in flags and x is not None}
    serve(ServerOptions.checked(given, "serve"), host, port, address)


@commands.command()
def export(model: Model, out: Out) -> None:
    """Merge a vlm model into a folder that plain transformers loads.

    The folder's README.md has the code that captions with it.
    """
    from raycap.commands.export import export

    print(export(model, out))
