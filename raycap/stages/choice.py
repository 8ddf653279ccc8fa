"""What `default` finds out before it chooses: about the data, the machines and the model hub.

Memory counts whole, and disk with the cache's own files as free. So a run that was stopped before
it had a record gets the same choice again, whatever else the machine is doing.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from raycap.config import Config
from raycap.machine import free_disk, total_memory
from raycap.models.devices import runs_on_bf16_cpu
from raycap.recipes import changed
from raycap.runtime import Capacity, Cluster, nodes
from raycap.stages.candidates import Choice, Hardware, Workload, choose
from raycap.stages.survey import Survey
from raycap.storage import Location
from raycap.text.word_counts import is_english

_LARGEST_CACHE = 100e9
# For a node that is not up yet and states no memory: the least that clouds commonly give.
_MEMORY_A_CORE, _MEMORY_A_CORE_BESIDE_A_GPU = 2 << 30, 4 << 30
_WITHOUT_A_NETWORK = Choice(
    "basic",
    {},
    "raycap chose `basic`, as the better recipes' models are not on this machine and cannot be "
    "downloaded.",
    "For much better captions, run `raycap fetch default` with a network, and train again.",
)


def choose_model(
    candidates: Mapping[str, Config],
    basic: Config,
    given: Collection[str],
    survey: Survey,
    cluster: Cluster,
    cache: Location,
) -> tuple[Config, Choice]:
    """`candidates` are configs by recipe, each with the user's settings, which `given` names.

    `basic` is the last resort, on a machine without a network that has only its encoder.
    """
    stated = next(iter(candidates.values())).text.language if "text.language" in given else "auto"
    work, hardware = _workload(survey, stated), _hardware(cluster, cache)
    offline: set[str] = set()
    while True:
        choice = choose(candidates, given, work, hardware, offline)
        config = changed(candidates[choice.recipe], choice.settings, choice.recipe)
        if choice.recipe in offline or _can_be_loaded(config):
            return config, choice
        if not config.model.capabilities.pretrained:
            # If nothing can be loaded, loading the chosen encoder says what to fetch.
            return (basic, _WITHOUT_A_NETWORK) if _can_be_loaded(basic) else (config, choice)
        offline.add(choice.recipe)


def _workload(survey: Survey, language: str) -> Workload:
    words = Counter(word for caption in survey.captions for word in caption.parts.words())
    words_an_image = survey.captions_an_image * words.total() / max(len(survey.captions), 1)
    looks_english = is_english({"skeleton": words, "attributes": {}})
    english = looks_english if language == "auto" else language == "en"
    sizes = survey.sizes
    return Workload(sizes["train"], sizes["val"], sizes["test"], words_an_image, english)


def _hardware(cluster: Cluster, cache: Location) -> Hardware:
    """The machines that would do the work, which on a cluster the driver's may not be."""
    capacity = cluster.capacity()
    gpus = capacity.gpus if capacity.uses_gpus(cluster.resources.gpu) else 0
    if not cluster.started:
        machines = [_this_machine()]
    elif capacity.grows:
        machines = _machines_to_come(capacity, bool(gpus))
    else:
        machines = [answer for _, answer in nodes.ask("GPU" if gpus else "CPU", _this_machine)]
    memory = min((memory for memory, _ in machines), default=0)
    bf16 = bool(machines) and all(has_bf16 for _, has_bf16 in machines)
    return Hardware(capacity.cpus, gpus, memory, bf16, _room_for_features(cache))


def _this_machine() -> tuple[int, bool]:
    return total_memory(), runs_on_bf16_cpu()


def _machines_to_come(capacity: Capacity, with_gpus: bool) -> list[tuple[int, bool]]:
    a_core = _MEMORY_A_CORE_BESIDE_A_GPU if with_gpus else _MEMORY_A_CORE
    kinds = [kind for kind in capacity.nodes if (kind.gpus if with_gpus else kind.cpus)]
    return [(kind.memory or kind.cpus * a_core, False) for kind in kinds]


def _room_for_features(cache: Location) -> float:
    """Half of a disk, since the shards and the models need room too."""
    if not cache.is_local:
        return _LARGEST_CACHE
    own = sum(file.info().size or 0 for file in cache.files()) if cache.exists() else 0
    return min((free_disk(cache) + own) / 2, _LARGEST_CACHE)


def _can_be_loaded(config: Config) -> bool:
    from huggingface_hub import file_exists, try_to_load_from_cache

    repository = config.model.base_name(config.encoder)
    if Path(repository).is_dir():
        return True
    if isinstance(try_to_load_from_cache(repository, "model.safetensors"), str):
        return True
    try:
        return file_exists(repository, "model.safetensors")
    except Exception:  # The hub's client and its HTTP library each have errors of their own.
        return False
