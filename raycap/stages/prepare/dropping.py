"""`audit.drop`: prepared data without the training captions that fit their images worst.

Actors cache each shard's cosines. Tasks then add up a histogram, which gives the threshold, and
write each shard's captions again. Only those files and the index depend on the share.
"""

import itertools
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from raycap.config import AuditConfig
from raycap.data import duplicates
from raycap.data.cache import DatasetIndex
from raycap.data.cache.files import FORMAT_VERSION
from raycap.data.cache.filtering import BINS_PER_UNIT, Dropped, ShardFilter, lowest_kept_bin
from raycap.data.images import PIXELS_VERSION
from raycap.data.samples import Problem
from raycap.migrations import read_stored, write_stored
from raycap.models.vision.siglip import download_siglip, siglip_identity
from raycap.progress import say
from raycap.runtime import ActorStep, Cluster
from raycap.stages.prepare.actors import ScoreCaptions, ShardJob, run_jobs
from raycap.stages.prepare.indexing import write_filtered_index
from raycap.stages.prepare.plan import PreparePlan
from raycap.stages.prepare.steps import siglip_workers
from raycap.storage import Location, fingerprint
from raycap.storage.lock import fill_missing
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
        scorer = self.identity if work.legacy else fingerprint(self.identity, PIXELS_VERSION)
        cosines = work.cache / "cosines" / f"v{FORMAT_VERSION}-{work.model.level}-{scorer}"
        filters = {}
        for shard, blocks in itertools.groupby(index.blocks("train"), lambda block: block.files):
            name = shard.captions.name
            filters[shard] = ShardFilter(list(blocks), cosines / name, folder / name)
        jobs = [
            replace(job, files=replace(job.files, captions=filters[job.files].target))
            if job.files in filters
            else job
            for job in work.jobs
        ]
        kept = replace(work, key=self.key(work), jobs=jobs)
        filtered = [folder / _SUMMARY, *(one.target for one in filters.values())]

        def write(missing: set[Location]) -> None:
            if missing.intersection(filtered):
                self._score(work, [x for x in work.jobs if x.files in filters], cosines, cluster)
                self._filter(list(filters.values()), folder, cluster)
            write_filtered_index(index, kept, cluster)

        files = [*filtered, DatasetIndex.place(work.cache, kept.key)]
        fill_missing(work.cache, folder.name, "the same filtered captions", files, write)
        stored = read_stored(folder / _SUMMARY)
        dropped = Dropped(**stored["dropped"])
        summary = DropSummary(folder, stored["scored"], stored["threshold"], dropped)
        return DatasetIndex.load(work.cache, kept.key), summary

    def _folder(self, work: PreparePlan) -> Location:
        """Where the kept captions go. The key has no encoder, so a fine-tuned one finds them."""
        captions = [job.files.captions.relative_to(work.cache) for job in work.jobs]
        splitting = work.data.model_dump(include={"val", "test", "group"})
        key = fingerprint(captions, splitting, self.identity, RULES_VERSION, self.share)
        if not work.legacy:
            key = fingerprint(key, PIXELS_VERSION, duplicates.VERSION)
        return work.cache / "captions" / f"v{FORMAT_VERSION}-kept-{key}"

    def _score(
        self, work: PreparePlan, jobs: list[ShardJob], out: Location, cluster: Cluster
    ) -> None:
        by_file = {out / job.files.captions.name: job for job in jobs}

        def score(missing: set[Location]) -> None:
            pending = [job for file, job in by_file.items() if file in missing]
            model, pool = siglip_workers(
                self.model, self.identity, work.cache, cluster, len(pending)
            )
            say(f"audit: scoring {len(pending):,} shards on {pool}")
            build = partial(ScoreCaptions, model, self.identity, work.model.level, out, pool)
            run_jobs("audit", pending, [ActorStep(build, pool)], cluster)

        entry = f"cosines-{fingerprint(sorted(job.files.captions.name for job in jobs))}"
        fill_missing(work.cache, entry, "the scores of the same shards", by_file, score)

    def _filter(self, filters: list[ShardFilter], folder: Location, cluster: Cluster) -> None:
        histogram = Counter[int]()
        for counts in cluster.map("histogram", ShardFilter.histogram, filters):
            histogram.update(counts)
        lowest = lowest_kept_bin(histogram, self.share)
        results = cluster.map("drop", partial(ShardFilter.write, lowest_kept=lowest), filters)
        summary = {"scored": histogram.total(), "threshold": lowest / BINS_PER_UNIT}
        write_stored(folder / _SUMMARY, summary | {"dropped": asdict(sum(results, Dropped()))})
