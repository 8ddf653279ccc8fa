"""Which lists of phases can train these models."""

from raycap.config import Phase, TrainConfig


def trains_attributes_alone(phase: Phase) -> bool:
    return set(phase.trains) == {"attributes"}


def check_phases(train: TrainConfig, flat: bool) -> None:
    for number, phase in enumerate(train.phases):
        if cause := _conflict(phase):
            raise ValueError(f"train.phases.{number}: {cause}")
    kept = [phase for phase in train.phases if not phase.is_scaffold]
    if not kept or "skeleton" not in kept[0].trains:
        raise ValueError(
            "train.phases: the first phase, after any scaffold, must train the skeleton."
        )
    if not flat and "attributes" not in kept[-1].trains:
        raise ValueError(
            "train.phases: the last phase must train the attributes, which depend on the rest."
        )
    trained: set[str] = set()
    parts = {"skeleton"} if flat else {"skeleton", "attributes"}
    for phase in train.phases:
        untrained = ({"scaffold"} if phase.is_scaffold else parts) - trained
        if phase.is_self_critical and untrained and not train.start_from:
            raise ValueError(
                f"train.phases: '{phase.name}' is self_critical, which refines a model that "
                f"already writes. Train the {' and '.join(sorted(untrained))} in an earlier "
                "phase, or set train.start_from."
            )
        trained.update(phase.trains)


def _conflict(phase: Phase) -> str | None:
    if phase.post_word and not trains_attributes_alone(phase):
        return (
            "post_word is affordable only with the Skel-LSTM frozen. "
            "Put it in a later phase with `trains: [attributes]`."
        )
    if phase.is_scaffold and {"skeleton", "attributes"} & set(phase.trains):
        return "the scaffold trains alone or with the encoder."
    if phase.tunes_encoder and not {"scaffold", "skeleton"} & set(phase.trains):
        return "the encoder trains together with the scaffold or the skeleton."
    return None
