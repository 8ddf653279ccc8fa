"""Commands that use a model."""

from typing import Annotated, Literal

import typer
from typer import Argument, Context, Option

from raycap.cli.options import Address, Json
from raycap.cli.output import plain, print_json

commands = typer.Typer()

Model = Annotated[str, Argument(help="A run, its model/ folder, or a Hugging Face id.")]
SkeletonGamma = Annotated[float | None, Option(help="Higher names more things.")]
AttributeGamma = Annotated[float | None, Option(help="Higher describes each more.")]
SkeletonBeam = Annotated[int | None, Option(help="The skeleton's beam size.")]
AttributeBeam = Annotated[int | None, Option(help="The attributes' beam size.")]
SkeletonWords = Annotated[int | None, Option(help="The longest skeleton.")]
AttributeWords = Annotated[int | None, Option(help="The most attributes of a word.")]
StopThreshold = Annotated[float | None, Option(help="Higher writes more sentences.")]
Sentences = Annotated[int | None, Option(help="The most sentences of a paragraph.")]
Candidates = Annotated[int | None, Option(help="Skeletons to rank with their attributes.")]
NoRepeat = Annotated[int | None, Option(help="Keep runs of this many words from recurring.")]
TopP = Annotated[float | None, Option(help="Sample from this much of the probability.")]
Temperature = Annotated[float | None, Option(help="Of that sampling.")]


def _decoding(context: Context) -> dict[str, float | None]:
    from raycap.config import DecodeConfig

    return {name: context.params[name] for name in DecodeConfig.model_fields}


@commands.command()
def caption(
    context: Context,
    model: Model,
    images: Annotated[list[str], Argument(help="Images, folders of them, or shards.")],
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
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, help="Of that sampling.")] = None,
    n_best: Annotated[
        int | None, Option(min=1, max=100, help="This many captions an image, with scores.")
    ] = None,
    others: Annotated[
        list[str] | None, Option("--with", help="Another model, for an ensemble.", metavar="MODEL")
    ] = None,
    as_json: Json = False,
    out: Annotated[str | None, Option(help="Also write COCO results.", metavar="FILE")] = None,
    attention: Annotated[
        str | None, Option(help="Also draw where the model looked.", metavar="DIR")
    ] = None,
) -> None:
    """Caption images, a line each. Settings default to the tuned ones."""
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
    shards: Annotated[str, Argument(help="A folder, glob or brace pattern.")],
    out: Annotated[str, Option(help="The folder for the results.", metavar="URI")],
    kind: Annotated[Literal["parquet", "jsonl"], Option("--format")] = "parquet",
    workers: Annotated[int | None, Option(min=1, help="By default, one a device.")] = None,
    gpu: Annotated[bool | None, Option(help="By default, GPUs if there are any.")] = None,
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
    """Caption shards on Ray, into a file for each. Run it again to resume."""
    from raycap.commands.caption_shards import caption_shards
    from raycap.config import ResourceConfig
    from raycap.progress import say

    resources = ResourceConfig(encoders=workers, gpu=gpu)
    counts = caption_shards(model, shards, out, kind, _decoding(context), resources, address)
    if counts["failed"]:
        say(f"Warning: {counts['failed']:,} images got no caption. Their rows give the `error`.")
    print(f"{counts['captioned']:,} captions in {out}")
    raise typer.Exit(int(not counts["captioned"]))
