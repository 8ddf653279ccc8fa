"""Commands that use a model."""

from typing import Annotated, Literal

import typer
from typer import Argument, Context, Option

from raycap.cli.options import Address, Json
from raycap.cli.output import plain, print_json

commands = typer.Typer()

Model = Annotated[
    str,
    Argument(help="A run folder, its model/ folder, or a Hugging Face repository (owner/name)."),
]
SkeletonGamma = Annotated[
    float | None,
    Option(help="Length bonus per skeleton word. Higher names more things; try -1 to 1.5."),
]
AttributeGamma = Annotated[
    float | None,
    Option(help="Length bonus per attribute word. Higher adds more detail; try -1 to 1.5."),
]
SkeletonBeam = Annotated[int | None, Option(help="Beam size for the skeleton.")]
AttributeBeam = Annotated[int | None, Option(help="Beam size for the attributes.")]
SkeletonWords = Annotated[int | None, Option(help="Maximum skeleton words per sentence.")]
AttributeWords = Annotated[int | None, Option(help="Maximum attributes per skeleton word.")]
StopThreshold = Annotated[
    float | None, Option(help="Paragraph models: from 0 to 1. Higher writes more sentences.")
]
Sentences = Annotated[int | None, Option(help="Paragraph models: maximum number of sentences.")]
Candidates = Annotated[
    int | None,
    Option(help="Add attributes to this many skeletons, then rerank the whole captions."),
]
NoRepeat = Annotated[
    int | None, Option(help="Block repeated n-grams of this length. 0 turns it off.")
]
TopP = Annotated[
    float | None,
    Option(help="Use nucleus sampling with this p, such as 0.9, instead of beam search."),
]
Temperature = Annotated[
    float | None, Option(help="Temperature for --top-p. Higher is more varied.")
]


def _decoding(context: Context) -> dict[str, float | None]:
    from raycap.config import DecodeConfig

    return {name: context.params[name] for name in DecodeConfig.model_fields}


@commands.command()
def caption(
    context: Context,
    model: Model,
    images: Annotated[
        list[str], Argument(help="Image files, folders of images, or WebDataset shards.")
    ],
    skeleton_gamma: SkeletonGamma = None,
    attribute_gamma: AttributeGamma = None,
    skeleton_beam: SkeletonBeam = None,
    attribute_beam: AttributeBeam = None,
    skeleton_words: SkeletonWords = None,
    attribute_words: AttributeWords = None,
    stop_threshold: StopThreshold = None,
    sentences: Sentences = None,
    candidates: Candidates = None,
    no_repeat: NoRepeat = None,
    top_p: TopP = None,
    temperature: Temperature = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="Random seed for --top-p.")
    ] = None,
    n_best: Annotated[
        int | None,
        Option(min=1, max=100, help="Print up to this many captions per image, with their scores."),
    ] = None,
    others: Annotated[
        list[str] | None,
        Option("--with", help="Ensemble with this model. May be repeated.", metavar="MODEL"),
    ] = None,
    as_json: Json = False,
    out: Annotated[
        str | None,
        Option(help="Also write a COCO results file, for `raycap score`.", metavar="FILE"),
    ] = None,
    attention: Annotated[
        str | None,
        Option(
            help="Also write a PNG of each image's attention maps to this folder.", metavar="DIR"
        ),
    ] = None,
) -> None:
    """Caption images with a trained model.

    Prints one line per image: its name, a tab and the caption. The model writes a skeleton ("dog
    runs on grass"), then the attributes of each word ("a brown", "the green"). Decoding options
    default to the values tuned for the model. A flat model has no attributes, and uses the
    --skeleton options for the whole caption.
    """
    from raycap.commands.caption import CaptionRequest, caption_all, check_results_file
    from raycap.data.samples import Problem
    from raycap.progress import say

    results_file = check_results_file(out) if out else None
    results, failed = [], False
    request = CaptionRequest([model, *(others or [])], _decoding(context), n_best, seed, attention)
    for item in caption_all(request, images):
        if isinstance(item, Problem):
            say(f"Error: {item.where}: {item.cause}.")
            failed = True
            continue
        if as_json:
            print_json(item.line)
        elif n_best:
            for one in item.line["n_best"]:
                name = plain(item.line["image"])
                print(f"{name}\t{one['caption']}\t{one['score']:.3f}", flush=True)
        else:
            print(f"{plain(item.line['image'])}\t{item.line['caption']}", flush=True)
        if results_file:
            results.append({"image_id": item.image_id, "caption": item.line["caption"]})
    if results_file and results:
        results_file.write_json(results)
    raise typer.Exit(int(failed))


@commands.command()
def caption_shards(
    context: Context,
    model: Model,
    shards: Annotated[
        str,
        Argument(help="WebDataset shards: a folder, a glob, or a pattern such as {000..127}.tar."),
    ],
    out: Annotated[str, Option(help="Output folder, local or s3://.", metavar="URI")],
    kind: Annotated[
        Literal["parquet", "jsonl"], Option("--format", help="Format of the output files.")
    ] = "parquet",
    workers: Annotated[
        int | None,
        Option(min=1, help="Number of Ray actors. Default: one per GPU, or else per CPU."),
    ] = None,
    gpu: Annotated[
        bool | None, Option(help="Require or avoid GPUs. Default: use them if there are any.")
    ] = None,
    address: Address = None,
    skeleton_gamma: SkeletonGamma = None,
    attribute_gamma: AttributeGamma = None,
    skeleton_beam: SkeletonBeam = None,
    attribute_beam: AttributeBeam = None,
    skeleton_words: SkeletonWords = None,
    attribute_words: AttributeWords = None,
    stop_threshold: StopThreshold = None,
    sentences: Sentences = None,
    candidates: Candidates = None,
    no_repeat: NoRepeat = None,
    top_p: TopP = None,
    temperature: Temperature = None,
) -> None:
    """Caption WebDataset shards in bulk, on Ray Data.

    Writes one file per shard. Repeat the command to resume. The decoding options are those of
    `raycap caption`, and default to the values tuned for the model.
    """
    from raycap.commands.caption_shards import caption_shards
    from raycap.config import ResourceConfig
    from raycap.progress import say

    resources = ResourceConfig(encoders=workers, gpu=gpu)
    counts = caption_shards(model, shards, out, kind, _decoding(context), resources, address)
    if counts["failed"]:
        say(f"Warning: {counts['failed']:,} images got no caption. Their rows give the `error`.")
    print(f"{counts['captioned']:,} captions in {out}")
    raise typer.Exit(int(not counts["captioned"]))
