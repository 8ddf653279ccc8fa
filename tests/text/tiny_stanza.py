"""Train a tiny stanza tagger and parser offline, so that tests can run the real Pipeline."""

import json
from pathlib import Path
from unittest import mock

# The models learn these by heart, and know nothing else.
TREES = [
    "(ROOT (S (NP (DT a) (JJ red) (NN dog)) (VP (VBZ runs)) (. .)))",
    "(ROOT (NP (DT a) (NN man) (CC and) (NN woman)))",
    "(ROOT (S (NP (DT the) (NN man)) (VP (VBZ holds) (NP (DT a) (JJ blue) (NN ball))) (. .)))",
    "(ROOT (NP (NP (DT a) (JJ blue) (NN ball)) (PP (IN on) (NP (DT the) (NN grass)))))",
]


def build_tiny_stanza(folder: Path) -> Path:
    """Fill `folder` with stanza resources, for `load_parser("stanza", str(folder))`."""
    import torch
    from stanza.models.constituency.tree_reader import read_trees

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for kind in ("pretrain", "pos", "constituency"):
            (folder / "en" / kind).mkdir(parents=True)
        trees = read_trees("\n".join(TREES))
        _write_vectors(folder, trees)
        _train_tagger(folder, trees)
        _train_parser(folder, trees)
        _write_index(folder)
    finally:
        torch.set_num_threads(threads)
    return folder


def build_tiny_tagger(folder: Path, language: str, sentences: list[str]) -> Path:
    """Resources with only a tagger, for another language. A sentence is "word/TAG word/TAG"."""
    from stanza.models.constituency.tree_reader import read_trees

    leaves = (("({1} {0})".format(*x.split("/")) for x in text.split()) for text in sentences)
    trees = read_trees("\n".join(f"(ROOT (S {' '.join(x)}))" for x in leaves))
    for kind in ("pretrain", "pos"):
        (folder / "en" / kind).mkdir(parents=True)
    _write_vectors(folder, trees)
    _train_tagger(folder, trees)
    (folder / "en").rename(folder / language)
    _write_index(folder, language)
    return folder


def _trusting_own_files(train):
    """Training reads back what it saved. The files stay in the format that stanza gives them."""

    def wrapped(folder, trees):
        import torch

        load = torch.load
        with mock.patch("torch.load", lambda *given, **_: load(*given, weights_only=False)):
            train(folder, trees)

    return wrapped


def _model(folder: Path, kind: str) -> str:
    return str(folder / "en" / kind / "tiny.pt")


def _options(**values: object) -> list[str]:
    return [text for name, value in values.items() for text in (f"--{name}", str(value))]


def _write_vectors(folder: Path, trees: list) -> None:
    import torch
    from stanza.models.common.pretrain import Pretrain, PretrainedWordVocab

    vocab = PretrainedWordVocab(sorted({word for tree in trees for word in tree.leaf_labels()}))
    Pretrain(vocab=vocab, emb=torch.eye(len(vocab))).save(_model(folder, "pretrain"))


@_trusting_own_files
def _train_tagger(folder: Path, trees: list) -> None:
    from stanza.models import tagger

    conllu = folder / "tags.conllu"
    with conllu.open("w") as file:
        for tree in trees:
            for number, node in enumerate(tree.yield_preterminals(), 1):
                word, tag = node.children[0].label, node.label
                file.write(f"{number}\t{word}\t_\t{tag}\t{tag}\t_\t{number - 1}\tdep\t_\t_\n")
            file.write("\n")
    options = _options(
        train_file=conllu,
        eval_file=conllu,
        wordvec_pretrain_file=_model(folder, "pretrain"),
        save_dir=folder / "en" / "pos",
        save_name="tiny.pt",
        lang="en",
        shorthand="en_tiny",
        hidden_dim=32,
        deep_biaff_hidden_dim=16,
        composite_deep_biaff_hidden_dim=16,
        transformed_dim=16,
        num_layers=1,
        dropout=0,
        word_dropout=0,
        lr=0.02,
        max_steps=60,
        eval_interval=60,
        seed=0,
    )
    tagger.main([*options, "--no_char", "--cpu"])


@_trusting_own_files
def _train_parser(folder: Path, trees: list) -> None:
    import torch
    from stanza.models import constituency_parser
    from stanza.models.common.foundation_cache import FoundationCache
    from stanza.models.common.utils import set_random_seed
    from stanza.models.constituency import parser_training

    options = _options(
        wordvec_pretrain_file=_model(folder, "pretrain"),
        save_dir=folder,
        shorthand="en_tiny",
        hidden_size=32,
        num_lstm_layers=1,
        num_output_layers=1,
        pattn_num_layers=0,
        lattn_d_proj=0,
    )
    args = constituency_parser.parse_args([*options, "--no_multistage", "--cpu"])
    set_random_seed(0)
    # stanza's own `train` scores with CoreNLP, so the loop is here.
    trainer, sequences, _, _ = parser_training.build_trainer(
        args, trees, trees, [], FoundationCache(), None
    )
    batch = parser_training.compose_train_data(trees, sequences)
    targets = {move: torch.tensor([index]) for index, move in enumerate(trainer.transitions)}
    loss = torch.nn.CrossEntropyLoss(reduction="sum")
    optimizer = torch.optim.Adam(trainer.model.parameters(), lr=0.01)
    trainer.model.eval()  # no dropout: the aim is to memorise
    for step in range(40):
        parser_training.train_model_one_batch(
            0, step, trainer.model, batch, targets, torch.nn.Identity(), loss, None, args
        )
        optimizer.step()
        optimizer.zero_grad()
    trainer.save(_model(folder, "constituency"), save_optimizer=False)


def _write_index(folder: Path, language: str = "en") -> None:
    entry = {"tiny": {"dependencies": [{"model": "pretrain", "package": "tiny"}]}}
    english = {
        "lang_name": "English",
        "packages": {"default": dict.fromkeys(("tokenize", "pos", "constituency"), "tiny")},
        "tokenize": {"tiny": {}},
        "pretrain": {"tiny": {}},
        "pos": entry,
        "constituency": entry,
    }
    (folder / "resources.json").write_text(json.dumps({language: english}))
