import hashlib
import itertools
import json
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from werkzeug.serving import generate_adhoc_ssl_context

from raycap.data.cache import CachedSample
from raycap.data.loader import read_images
from raycap.data.shards.shard import read_shard
from raycap.data.shards.shard_set import find_shards
from raycap.errors import RaycapError
from raycap.storage import Location
from tests.datasets import plain_samples, write_tar
from tests.servers import Server, file_reply, use_hub

KEYS = [[f"{shard}-{number:03}" for number in range(100)] for shard in range(2)]


@pytest.fixture
def files(tmp_path):
    for number, keys in enumerate(KEYS):
        write_tar(tmp_path / f"{number}.tar", plain_samples(keys))
    return {f"data/{file.name}": file.read_bytes() for file in sorted(tmp_path.iterdir())}


def web(files, ranges=True):
    def respond(request):
        content = files.get(request.path.lstrip("/"))
        return file_reply(request, content, ranges) if content else (404, {}, b"")

    return Server(respond)


def keys_of(pattern):
    return [[sample.key for sample in read_shard(s)] for s in find_shards(pattern).shards]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", [None, "cut", "busy", "down"])
def test_a_brace_pattern_reads_whole_through_faults(files, ranges, fault):
    with web(files, ranges) as server:
        calls = itertools.count()
        server.fault = lambda r: r.headers["Range"] != "bytes=0-0" and next(calls) < 2 and fault
        assert keys_of(f"{server.url}/data/{{0..1}}.tar") == KEYS
        assert (
            Location(f"{server.url}/data/1.tar").read_range(700, 9) == files["data/1.tar"][700:709]
        )


def test_a_changed_file_has_another_identity(files):
    with web(files) as server:
        [shard] = find_shards(f"{server.url}/data/0.tar").shards
        before = shard.identity()
        files["data/0.tar"] = files["data/0.tar"][:-1] + b"\1"
        assert shard.identity() != before


def test_the_web_cannot_be_listed_or_written(files):
    with web(files) as server:
        with pytest.raises(RaycapError, match="brace pattern"):
            find_shards(f"{server.url}/data/*.tar")
        with pytest.raises(RaycapError, match="read-only"):
            Location(f"{server.url}/new").write_bytes(b"")


def test_an_untrusted_certificate_is_named(files):
    server = web(files)
    server.socket = generate_adhoc_ssl_context().wrap_socket(server.socket, server_side=True)
    with server, pytest.raises(RaycapError, match=r"not trusted.*REQUESTS_CA_BUNDLE"):
        Location(f"https://127.0.0.1:{server.server_port}/data/0.tar").read_bytes()


@pytest.mark.parametrize(
    "uri",
    [
        "s3://key:hun/ter2@bucket/a",
        "https://me:hunter2@host/a.tar",
        "https://host/a.tar?X-Amz-Signature=hunter2",
    ],
)
def test_a_secret_in_a_uri_is_refused_unprinted(uri):
    with pytest.raises(RaycapError, match="would end up in logs") as refusal:
        Location.of(uri)
    assert "ter2" not in str(refusal.value)


@pytest.mark.parametrize("uri", ["hf://datasets/a/b@v1/c", "s3://b/me@x/?.tar", "http://h:80/a@b"])
def test_other_uses_of_those_signs_pass(uri):
    assert Location.of(uri).uri == uri


def hub(files, storage):
    """The few routes of the Hugging Face hub that serve one private dataset."""

    def row(name):
        if name not in files:
            return {"type": "directory", "path": name, "oid": "0"}
        size = len(files[name])
        lfs = {"oid": hashlib.sha256(files[name]).hexdigest(), "size": size, "pointerSize": 1}
        return {"type": "file", "path": name, "oid": "0", "size": size, "lfs": lfs}

    def respond(request):
        url = urlsplit(request.path)
        path, names = unquote(url.path), ["data", *files]
        if request.headers["Authorization"] != "Bearer hf_token":
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if "/resolve/main/" in path:
            name = path.partition("/resolve/main/")[2]
            linked = f'"{row(name)["lfs"]["oid"]}"'
            return 302, {"Location": f"{storage}/{name}", "X-Linked-Etag": linked}, b""
        reply = {"id": "org/set"}
        if "/paths-info/" in path:
            reply = [row(n) for n in parse_qs(request.body.decode())["paths"] if n in names]
        elif "/tree/" in path:
            folder = path.partition("/tree/main")[2].strip("/")
            reply = [row(n) for n in names if n.rpartition("/")[0] == folder]
        return 200, {}, json.dumps(reply).encode()

    return Server(respond)


@pytest.mark.parametrize("pattern", ["data", "data/*.tar", "data/{0..1}.tar"])
def test_hub_shards_are_listed_and_read_with_the_token(files, pattern, monkeypatch):
    with web(files) as storage, hub(files, storage.url) as server:
        use_hub(monkeypatch, server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_token")
        tokens, calls = [], itertools.count()
        storage.fault = lambda r: (
            tokens.append(r.headers["Authorization"]) or ("cut" if next(calls) < 2 else None)
        )
        assert keys_of(f"hf://datasets/org/set/{pattern}") == KEYS
        assert set(tokens) == {None}, "the token must not follow a redirect"


def test_a_private_hub_dataset_asks_for_the_token(files, monkeypatch):
    with hub(files, "") as server:
        use_hub(monkeypatch, server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_other")
        with pytest.raises(RaycapError, match="set HF_TOKEN"):
            find_shards("hf://datasets/org/set/data")


def test_a_hub_file_that_changes_under_a_broken_read_is_refused(files, monkeypatch):
    def replace_and_cut(request):
        files["data/0.tar"], storage.fault = files["data/1.tar"], lambda request: None
        return "cut"

    with web(files) as storage, hub(files, storage.url) as server:
        use_hub(monkeypatch, server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_token")
        [shard] = find_shards("hf://datasets/org/set/data/0.tar").shards
        storage.fault = replace_and_cut
        with pytest.raises(RaycapError, match="changed while it was being read"):
            list(read_shard(shard))


def test_many_images_of_a_hub_shard_take_one_request(files, monkeypatch):
    with web(files) as storage, hub(files, storage.url) as server:
        use_hub(monkeypatch, server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_token")
        [shard] = find_shards("hf://datasets/org/set/data/0.tar").shards
        samples = list(read_shard(shard))[::-3]
        storage.seen.clear()
        rows = [CachedSample(x.key, x.entry, [], x.extent) for x in samples]
        assert read_images(shard, rows) == [x.image for x in samples] and len(storage.seen) == 1


@pytest.mark.parametrize("headers", [{"RateLimit": '"resolvers";r=0;t=290'}, {"Retry-After": 290}])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_says(headers, monkeypatch):
    monkeypatch.setattr("time.sleep", (slept := []).append)
    with Server(lambda _: (200, {}, b"content") if slept else (429, headers, b"")) as server:
        assert Location(f"{server.url}/a").read_bytes() == b"content"
    assert slept == [290]
