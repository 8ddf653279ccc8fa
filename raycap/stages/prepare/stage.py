"""Prepare: shards stream through parser actors and encoder actors into the cache."""

from functools import partial

from raycap.data.cache.index import DatasetIndex
from raycap.models.vision.encoder import DESCRIPTION, EncoderDescription, ImageEncoder
from raycap.progress import say
from raycap.runtime import Cluster
from raycap.stages.prepare.actors import run_jobs
from raycap.stages.prepare.indexing import write_index
from raycap.stages.prepare.plan import PreparePlan
from raycap.stages.prepare.steps import actor_steps
from raycap.storage import Location, fingerprint
from raycap.storage.lock import fill_missing, fill_once


def publish_encoder(encoder: ImageEncoder, cache: Location) -> Location:
    """Put the weights where every node reads them, so that only the driver needs the hub."""
    folder = cache / "encoders" / encoder.identity()
    fill_once(cache, folder / DESCRIPTION, "the same encoder", partial(encoder.save, folder))
    return folder


def adopt_encoder(saved: Location, cache: Location) -> Location:
    """Copy a trained model's encoder to the cache, under the key of its run's features."""
    folder = cache / "encoders" / EncoderDescription.read(saved).identity
    copy = partial(saved.copy_folder, folder, last=DESCRIPTION)
    fill_once(cache, folder / DESCRIPTION, "the same encoder", copy)
    return folder


def prepare(work: PreparePlan, cluster: Cluster) -> DatasetIndex:
    captions = [job.files.captions for job in work.jobs]
    features = [job.files.features for job in work.jobs]
    files = [*captions, *features, DatasetIndex.place(work.cache, work.key)]
    # By the shards alone: runs with another parser share features, and vice versa.
    entry = f"prepare-{fingerprint(sorted(file.name for file in features))}"
    what = "captions and features of the same shards"
    fill_missing(work.cache, entry, what, files, partial(_fill_cache, work, cluster))
    found = DatasetIndex.load(work.cache, work.key)
    if work.text.written and "forms" not in found.word_counts:
        # An index from before spellings were counted is built again if the run needs them.
        return write_index(work, cluster)
    return found


def _fill_cache(work: PreparePlan, cluster: Cluster, missing: set[Location]) -> None:
    unparsed = sum(job.files.captions in missing for job in work.jobs)
    unencoded = sum(job.files.features in missing for job in work.jobs)
    if work.distillation and unparsed:
        distil = partial(work.distillation.run, work.jobs, work.text, work.model.level, cluster)
        fill_once(work.cache, work.distillation.agreement, "the same chunker", distil)
        say(work.distillation.report())
    if pending := [x for x in work.jobs if {x.files.captions, x.files.features} & missing]:
        run_jobs("prepare", pending, actor_steps(work, cluster, unparsed, unencoded), cluster)
    if DatasetIndex.place(work.cache, work.key) in missing:
        write_index(work, cluster)
