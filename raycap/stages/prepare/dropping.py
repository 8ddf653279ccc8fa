"""`audit.drop`: prepared data without the training captions that fit their images worst.

Actors cache each shard's cosines. Tasks then add up a histogram, which gives the threshold, and
write each shard's captions again. Only those files and the index depend on the share.
"""

import itertools
import shutil
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from raycap.config import AuditConfig
from raycap.data.cache import DatasetIndex, ShardFiles
from raycap.data.cache.files import FORMAT_VERSION
from raycap.data.cache.filtering import BINS_PER_UNIT, Dropped, ShardFilter, lowest_kept_bin
from raycap.data.samples import Problem
from raycap.machine import process_memory
from raycap.migrations import read_stored, write_stored
from raycap.models.vision.siglip import download_siglip, siglip_files, siglip_identity
from raycap.progress import say
from raycap.runtime import ActorStep, Cluster, pools
from raycap.stages.prepare.actors import ScoreCaptions, ScoreJob
from raycap.stages.prepare.stage import PreparePlan, are_missing, build_index, run_jobs
from raycap.storage import Location, fingerprint
from raycap.storage.lock import cache_lock, fill_once
from raycap.text.boilerplate import RULES_VERSION

_SUMMARY = "dropped.json"


@dataclass(frozen=True)
class DropSummary:
    folder: Location  # With the lists of all that was dropped.
    scored: int
    threshold: float
    dropped: Dropped

    def __str__(self) -> str:
        return (
            f"{self.dropped.captions:,} of {self.scored:,} training captions were dropped for a "
            f"score below {self.threshold:.3f}, and with them {self.dropped.images:,} images"
        )

    def problems(self) -> list[Problem]:
        """For problems.json, which stays small however large the data is."""
        listed = f"The worst follow, and all are in {self.folder}/*.dropped.jsonl"
        found = [Problem("audit.drop", f"{self}. {listed}")]
        for line in self.dropped.worst:
            why = ", ".join([f"score {line['score']:.3f}", *line["reasons"]])
            found.append(Problem(line["key"], f"dropped ({why}): {line['caption'][:200]}"))
        return found


@dataclass(frozen=True)
class CaptionFilter:
    model: Path  # On the driver.
    identity: str
    share: float

    @classmethod
    def of(cls, config: AuditConfig) -> Self | None:
        if not config.drop:
            return None
        model = download_siglip(config.model)
        return cls(model, siglip_identity(model), config.drop)

    def key(self, work: PreparePlan) -> str:
        """The key of the index that `apply` returns."""
        return fingerprint(work.key, self._folder(work).name)

    def apply(
        self, work: PreparePlan, index: DatasetIndex, cluster: Cluster
    ) -> tuple[DatasetIndex, DropSummary]:
        """Filter the `index` that `work` gave. Shards without training images stay as they are."""
        folder = self._folder(work)
        cosines = work.cache / "cosines" / f"v{FORMAT_VERSION}-{work.model.level}-{self.identity}"
        filters = {}
        for files, blocks in itertools.groupby(index.blocks("train"), lambda block: block.files):
            name = files.captions.name
            filters[files] = ShardFilter(list(blocks), cosines / name, folder / name)
        needed = [folder / _SUMMARY, *(one.target for one in filters.values())]
        unfiltered = any(are_missing(needed))
        if unfiltered:
            self._score(work, filters, cluster)
            with cache_lock(work.cache, folder.name, "the same filtered captions"):
                if any(are_missing(needed)):
                    self._filter(list(filters.values()), folder, cluster)
        jobs = [
            replace(job, files=replace(job.files, captions=filters[job.files].target))
            if job.files in filters
            else job
            for job in work.jobs
        ]
        kept = replace(work, key=self.key(work), jobs=jobs)
        if unfiltered or not DatasetIndex.place(work.cache, kept.key).exists():
            build_index(kept, index.rule, cluster).save(work.cache)
        stored = read_stored(folder / _SUMMARY)
        dropped = Dropped(**stored["dropped"])
        summary = DropSummary(folder, stored["scored"], stored["threshold"], dropped)
        return DatasetIndex.load(work.cache, kept.key), summary

    def publish(self, cache: Location) -> Location:
        """Put the model where every node reads it, so that only the driver needs the hub."""
        folder = cache / "scorers" / self.identity
        marker = folder / "config.json"

        def copy() -> None:
            for file in sorted(siglip_files(self.model), key=lambda x: x.name == marker.name):
                with file.open("rb") as source, (folder / file.name).writing() as target:
                    shutil.copyfileobj(source, target)

        fill_once(cache, marker, "the same SigLIP model", copy)
        return folder

    def _folder(self, work: PreparePlan) -> Location:
        """Where the kept captions go. The key has no encoder, so a fine-tuned one finds them."""
        captions = [job.files.captions.relative_to(work.cache) for job in work.jobs]
        splitting = work.data.model_dump(include={"val", "test", "group"})
        key = fingerprint(captions, splitting, self.identity, RULES_VERSION, self.share)
        return work.cache / "captions" / f"v{FORMAT_VERSION}-kept-{key}"

    def _score(
        self, work: PreparePlan, filters: dict[ShardFiles, ShardFilter], cluster: Cluster
    ) -> None:
        jobs = [
            ScoreJob(x.shard, filters[x.files].cosines) for x in work.jobs if x.files in filters
        ]
        files = [job.cosines for job in jobs]
        entry = f"cosines-{fingerprint(sorted(file.name for file in files))}"
        with cache_lock(work.cache, entry, "the scores of the same shards"):
            pending = list(itertools.compress(jobs, are_missing(files)))
            if not pending:
                return
            size = sum(file.stat().st_size for file in siglip_files(self.model))
            capacity = replace(cluster.start(), worker_memory=process_memory(size))
            pool = pools.encoders(capacity, cluster.resources, len(pending))
            model = Location.of(self.model) if cluster.one_node else self.publish(work.cache)
            say(f"audit: scoring {len(pending):,} shards on {pool}")
            build = partial(ScoreCaptions, model, self.identity, work.model.level, pool)
            run_jobs("audit", pending, [ActorStep(build, pool)], cluster)

    def _filter(self, filters: list[ShardFilter], folder: Location, cluster: Cluster) -> None:
        histogram = Counter[int]()
        for counts in cluster.map("histogram", ShardFilter.histogram, filters):
            histogram.update(counts)
        lowest = lowest_kept_bin(histogram, self.share)
        results = cluster.map("drop", partial(ShardFilter.write, lowest_kept=lowest), filters)
        summary = {"scored": histogram.total(), "threshold": lowest / BINS_PER_UNIT}
        write_stored(folder / _SUMMARY, summary | {"dropped": asdict(sum(results, Dropped()))})
