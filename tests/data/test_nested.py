"""Captions and images inside nested records, and texts that must not be taken for captions."""

import base64
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raycap.cli.inspect import inspect_dataset
from raycap.config import DataConfig
from raycap.errors import RaycapError
from tests.data.test_tables import as_csv, as_parquet, captions, read
from tests.data.test_warnings import warned
from tests.datasets import image_bytes, write_files, write_tar

TEXTS = {"n1.jpg": "A heron wades in a pond.", "n2.jpg": "Two kites fly over a beach."}
PHOTOS = dict.fromkeys(f"pics/{name}" for name in TEXTS)
EXPECTED = {name: [text] for name, text in TEXTS.items()}
ASK = "Describe this picture."


def by_file(table):
    return {r.image.name: r.entry.captions for r in table.records.values()}


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def turns(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[n % 2], text), strict=True)) for n, text in enumerate(texts)]


def text_part(text):
    return {"type": "text", "text": text}


def label(text, name="words", **more):
    return {"result": [{"from_name": name, "type": "textarea", "value": {"text": [text]}}]} | more


SHAPES = {
    "conversations": lambda image, text: {
        "id": 7,
        "image": image,
        "conversations": turns(
            f"<image>\n{ASK}", text, keys=("from", "value"), roles=("human", "gpt")
        ),
    },
    "system prompt and a list of one image": lambda image, text: {
        "messages": [
            {"role": "system", "content": "You are terse."},
            *turns("<image>What is this?", text),
        ],
        "images": [image],
    },
    "image among the parts": lambda image, text: {
        "messages": turns([{"type": "image", "image": image}, text_part(ASK)], [text_part(text)])
    },
    "image as a signed URL": lambda image, text: {
        "messages": turns([{"image_url": {"url": f"https://x.invalid/{image}?sig=1"}}], text)
    },
    "image between tags": lambda image, text: {
        "conversations": turns(f"Picture 1: <img>{image}</img>\n{ASK}", text)
    },
    "parts": lambda image, text: {
        "contents": turns(
            [{"fileData": {"fileUri": f"gs://b/{image}"}}, {"text": ASK}],
            [{"text": text}],
            keys=("role", "parts"),
            roles=("user", "model"),
        )
    },
    "a later request": lambda image, text: {
        "image": image,
        "messages": turns("Is it day?", "Yes it is.", ASK, text, "Any people?", "None at all."),
    },
    "preference pair": lambda image, text: {
        "images": [image],
        "prompt": turns(ASK),
        "chosen": [{"role": "assistant", "content": text}],
        "rejected": [{"role": "assistant", "content": f"Not {text}"}],
    },
    "a list for each field": lambda image, text: {
        "image": image,
        "conversations": {"from": ["human", "gpt"], "value": ["Go on then", text]},
    },
    "a list for each field, with flags": lambda image, text: {
        "image": image,
        "captions": {"text": ["Junk text", text], "is_rejected": [True, False]},
    },
    "written out": lambda image, text: {"image": image, "text": f"USER: {ASK} ASSISTANT: {text}"},
    "beside its tokens": lambda image, text: {
        "image/key": image,
        "en": {"caption": [text], "caption/tokenized": [text.lower()]},
    },
    "prefix": lambda image, text: {"image": image, "prefix": "<CAPTION>", "suffix": text},
    "prompt": lambda image, text: {
        "image": image,
        "prompt": f"Was zeigt {image}",
        "response": text,
    },
    "prompt called text": lambda image, text: {"image": image, "text": ASK, "answer": text},
    "instruction": lambda image, text: {
        "instruction": ASK,
        "input": "",
        "output": text,
        "images": [image],
    },
    "pairs in a list": lambda image, text: {
        "images": [image],
        "texts": [{"user": ASK, "assistant": text, "source": "a web crawl"}],
    },
    "labelling tool": lambda image, text: {
        "id": 3,
        "data": {"photo": f"/data/local-files/?d=pics%2F{image}"},
        "annotations": [label("Skip me please", was_cancelled=True), label(text)],
        "predictions": [label(f"A guess at {text}", "caption")],
    },
    "objects": lambda image, text: {
        "image": {"file_name": image, "width": 4},
        "annotation": {"caption": text, "author": "Some Body"},
    },
    "flagged sentences": lambda image, text: {
        "image": [image],
        "captions": [{"text": "Buy cheap pills", "status": "spam"}, {"text": text, "status": "ok"}],
    },
}


@pytest.mark.parametrize("form", ["jsonl", "json", "parquet", "csv"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_read_in_each_form(tmp_path, shape, form):
    rows = [SHAPES[shape](*pair) for pair in TEXTS.items()]
    if form == "parquet":
        try:
            content = as_parquet(rows)
        except pa.ArrowException:  # A column of mixed types is stored as JSON text.
            content = as_parquet([{k: json.dumps(v) for k, v in row.items()} for row in rows])
    elif form == "csv":
        content = as_csv([("", *rows[0]), *((n, *row.values()) for n, row in enumerate(rows))])
    else:
        content = lines(rows) if form == "jsonl" else json.dumps(rows)
    table = read(tmp_path, PHOTOS | {f"set.{form}": content, "info.json": '{"v1": "a first try"}'})
    assert (by_file(table), table.problems) == (EXPECTED, [])


@pytest.mark.parametrize(
    "path",
    ["chat.1.content", "chat[-1].content", "Chat.assistant.content", "chat[*].content", "chat"],
)
def test_a_flag_takes_a_path(tmp_path, path):
    rows = [
        {"a": {"b": [name]}, "c": "n9.jpg", "chat": turns(ASK, text), "m": {"part": "dev"}}
        for name, text in TEXTS.items()
    ]
    flags = {"image_column": "a.b.0", "caption_column": [path], "split_column": "m.part"}
    table = read(tmp_path, PHOTOS | {"c.jsonl": lines(rows)}, **flags)
    assert captions(table) == EXPECTED
    assert {record.entry.split for record in table.records.values()} == {"val"}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("shape", "flag"),
    [
        ("conversations", None),
        ("conversations", "conversations.value"),
        ("prompt called text", None),
    ],
)
def test_each_images_own_json_may_hold_a_chat(tmp_path, shape, flag, packed):
    files = {}
    for n, (name, text) in enumerate(TEXTS.items()):
        files[name] = image_bytes((n, 0, 0))
        files[name.replace("jpg", "json")] = json.dumps(SHAPES[shape](name, text)).encode()
    write_tar(tmp_path / "0.tar", files.items()) if packed else write_files(tmp_path, files)
    found = inspect_dataset(str(tmp_path), DataConfig(caption_column=flag and [flag]))
    assert {entry.file_name: entry.captions for entry in found.entries} == EXPECTED


def test_an_images_own_json_may_flag_it(tmp_path):
    files = dict.fromkeys(["a.jpg", "b.jpg", "c.jpg"]) | {"a.txt": "x", "b.txt": "y", "c.txt": "z"}
    table = read(tmp_path, files | {"a.json": '{"is_rejected": true}'})
    assert list(table.records) == ["b.jpg", "c.jpg"] and warned(table, "left out 1 text")


def test_two_nested_texts_need_the_flag_that_the_message_gives(tmp_path):
    rows = [{"image": n, "caption": {"en": text, "de": f"Da {text}"}} for n, text in TEXTS.items()]
    files = PHOTOS | {"c.json": json.dumps(rows)}
    cause = r"^\S+c\.json: 'caption\.en' and 'caption\.de' could both hold .*--caption-column"
    with pytest.raises(RaycapError, match=cause):
        read(tmp_path, files)
    assert captions(read(tmp_path, files, caption_column=["caption.en"])) == EXPECTED


@pytest.mark.parametrize(
    "fields",
    [{"prompt": ASK}, {"question": "What colour is the kite?"}, {"talk": [ASK, "A kite flies."]}],
)
def test_prompts_alone_are_refused(tmp_path, fields):
    rows = [{"image": name} | fields for name in TEXTS]
    with pytest.raises(RaycapError, match=r"holds prompts.*--caption-column"):
        read(tmp_path, PHOTOS | {"c.jsonl": lines(rows)})


def test_a_generators_prompts_are_captions(tmp_path):
    rows = [{"image": n, "prompt": text, "output": "done"} for n, text in TEXTS.items()]
    assert captions(read(tmp_path, PHOTOS | {"c.jsonl": lines(rows)})) == EXPECTED


@pytest.mark.parametrize(
    ("fields", "column", "text"),
    [
        ({"text": ASK}, "text", ASK),
        ({"messages": turns("Is there a dog?", "Yes", "Why?", "Rain.")}, "messages", "Yes"),
        ({"question": "Is there a dog?", "answer": "Yes"}, "answer", "Yes"),
    ],
)
def test_what_may_be_no_caption_is_read_only_if_a_flag_names_it(tmp_path, fields, column, text):
    files = PHOTOS | {"c.jsonl": lines({"image": name} | fields for name in TEXTS)}
    with pytest.raises(RaycapError, match=f"--caption-column.*{column}"):
        read(tmp_path, files)
    assert list(captions(read(tmp_path, files, caption_column=[column])).values()) == [[text]] * 2


def test_rows_without_one_image_or_an_answer_are_rejected(tmp_path):
    rows = [{"images": [name], "messages": turns(ASK, text)} for name, text in TEXTS.items()] + [
        {"images": list(TEXTS), "messages": turns(ASK, "They differ.")},
        {"images": ["n1.jpg"], "messages": turns(ASK)},
        {"messages": turns("Hello", "Good day to you.")},
    ]
    table = read(tmp_path, PHOTOS | {"c.jsonl": lines(rows)})
    assert captions(table) == EXPECTED
    assert [problem.cause[:12] for problem in table.problems] == [
        "has 2 images",
        "its chat has",
        "its 'images'",
    ]


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [("is_rejected", "TRUE", "FALSE"), ("Approved", "no", "yes"), ("status", "Rejected", "new")],
)
def test_flagged_rows_are_left_out_and_are_no_problems(tmp_path, name, bad, good):
    rows = [(*pair, good) for pair in TEXTS.items()] + [("n1.jpg", "Junk", bad)] * 9
    files = PHOTOS | {"c.csv": as_csv([("image", "caption", name), *rows])}
    table = read(tmp_path, files)
    assert (captions(table), table.problems) == (EXPECTED, []) and warned(table, "left out 9 texts")
    assert len(captions(read(tmp_path, files, skip_flagged=False))["n1.jpg"]) == 10


def test_images_inside_a_list_in_parquet_or_a_url_in_a_chat(tmp_path):
    pictures = [image_bytes((n, 0, 0)) for n in range(2)]
    chats = [turns(ASK, text) for text in TEXTS.values()]
    hub = [
        {"images": [{"bytes": picture, "path": None}], "messages": chat}
        for picture, chat in zip(pictures, chats, strict=True)
    ]
    urls = (f"data:image/png;base64,{base64.b64encode(one).decode()}" for one in pictures)
    inline = [
        {"messages": turns([{"image_url": {"url": url}}], text)}
        for url, text in zip(urls, TEXTS.values(), strict=True)
    ]
    within = [
        {"messages": turns([{"image": row["images"][0], "text": None}], [{"text": text}])}
        for row, text in zip(hub, TEXTS.values(), strict=True)
    ]
    files = {
        "a.parquet": as_parquet(hub),
        "b.parquet": as_parquet(within),
        "c.jsonl": lines(inline),
    }
    for name, content in files.items():
        records = read(tmp_path, {name: content}, name).records.values()
        assert [(r.image.read_bytes(), *r.entry.captions) for r in records] == list(
            zip(pictures, TEXTS.values(), strict=True)
        )
        assert not inspect_dataset(str(tmp_path / name), DataConfig()).problems


def test_a_bad_cell_in_parquet_costs_its_row(tmp_path):
    texts = pa.array([b"caf\xe9", *map(str.encode, TEXTS.values())]).view(pa.string())
    pq.write_table(pa.table({"image": ["n1.jpg", *TEXTS], "text": texts}), tmp_path / "c.parquet")
    table = read(tmp_path, PHOTOS)
    assert captions(table) == EXPECTED and table.problems[0].where.endswith("row 0")


@pytest.mark.parametrize("form", ["<start> {} <end>", "startseq {} endseq", "{} &amp; more"])
def test_markup_in_captions_is_cleaned_and_counted(tmp_path, form):
    def warnings(form):
        rows = [{"image": name, "caption": form.format(text)} for name, text in TEXTS.items()]
        data = write_files(tmp_path, PHOTOS | {"c.jsonl": lines(rows)})
        return " ".join(inspect_dataset(str(data), DataConfig()).summary()["warnings"])

    assert "cleaned 2 texts" in warnings(form)
    assert "cleaned" not in warnings("{} R&D; 1 < 2 > 0")
