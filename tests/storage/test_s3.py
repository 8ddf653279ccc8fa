import itertools
import json
import random
import signal
import tempfile
import threading
import time

import pytest

from raycap.data.cache.index import DatasetIndex
from raycap.data.shards.shard import Shard, read_shard
from raycap.data.shards.shard_set import find_shards
from raycap.errors import RaycapError
from raycap.storage import Location, location, s3
from tests import servers
from tests.datasets import plain_samples, prepared_index, write_tar

only_minio = pytest.mark.parametrize(
    "endpoint", [pytest.param("minio", marks=pytest.mark.programs)], indirect=True
)
KEYS = [f"{number:04}" for number in range(300)]


@pytest.fixture
def shard(bucket, tmp_path):
    write_tar(tmp_path / "a.tar", plain_samples(KEYS))
    (bucket / "data/0.tar").write_bytes((tmp_path / "a.tar").read_bytes())
    return Shard(bucket / "data/0.tar")


def change_settings(monkeypatch, **values):
    location._remote_store.cache_clear()
    for name, value in values.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)


def test_s3_behaves_as_a_disk_does(bucket, tmp_path):
    def observe(root):
        for name in ("a/b c+é.txt", "a/deep/d", "ab", "empty"):
            (root / name).write_bytes(name.encode() * (name != "empty"))
        with pytest.raises(ZeroDivisionError), (root / "ab").writing() as file:
            file.write(b"half")
            raise ZeroDivisionError
        with pytest.raises(RaycapError, match="none: no such file"):
            (root / "none").read_bytes()
        seen = [[f.relative_to(root) for f in found] for found in (root.files(), root.children())]
        for place in (root / name for name in ("a", "ab", "a/deep", "none", "empty")):
            seen.append((place.exists(), place.is_dir(), place.is_file() and place.read_bytes()))
        seen += [(root / "ab").read_range(1, 99), (root / "empty").read_range(0, 9)]
        (root / "a").remove()
        (root / "none").remove()
        return [*seen, [file.name for file in root.files()]]

    assert observe(bucket / "root") == observe(Location.of(tmp_path))


def test_a_listing_skips_folder_marks_and_keeps_odd_names(bucket, endpoint):
    """Consoles write the marks, and a folder copied from a Mac may hold the icon."""
    for key in ("data/", "data/train/", "data/train/a.jpg", "data/Icon\r"):
        servers.s3_client(endpoint).put_object(Bucket=bucket.name, Key=key)
    listed = [file.relative_to(bucket) for file in (bucket / "data").files()]
    assert listed == ["data/Icon\r", "data/train/a.jpg"]


@only_minio
def test_listings_page_past_a_thousand_keys(bucket, endpoint):
    names, client = [f"{number:04}.tar" for number in range(1010)], servers.s3_client(endpoint)
    for name in names:
        client.put_object(Bucket=bucket.name, Key=f"many/{name}")
    assert [shard.location.name for shard in find_shards(f"{bucket}/many").shards] == names
    assert len((bucket / "many").children()) == len(names)


def test_a_shard_is_one_stream_and_never_touches_the_disk(shard, proxy, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    proxy.seen.clear()
    assert [sample.key for sample in read_shard(shard)] == KEYS
    assert [method for method, _ in proxy.seen] == ["HEAD", "GET"]


@pytest.mark.parametrize("fault", ["cut", "busy", "down"])
def test_faults_lose_and_double_no_sample(shard, proxy, fault):
    whole, calls = list(read_shard(shard)), itertools.count()
    proxy.seen.clear()
    proxy.fault = lambda request: fault if request.command == "GET" and next(calls) < 3 else None
    assert list(read_shard(shard)) == whole
    assert len(proxy.seen) == 5


def test_a_stream_older_than_the_retry_time_still_resumes(bucket, proxy, monkeypatch):
    """A slow encoder keeps a shard open for longer than that."""
    monkeypatch.setenv("RAYCAP_RETRY_SECONDS", "1")
    content = random.Random(0).randbytes(60 << 20)  # More than a client buffers.
    (bucket / "file").write_bytes(content)
    calls = itertools.count()
    proxy.fault = lambda request: "cut" if request.command == "GET" and not next(calls) else None
    with (bucket / "file").open() as file:
        start = file.read(1000)
        time.sleep(2)
        is_whole = start + file.read() == content
    assert is_whole


def test_ctrl_c_ends_the_retries(shard, proxy):
    def interrupt_and_refuse(_):
        if len(proxy.seen) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return "busy"

    proxy.seen.clear()
    proxy.fault = interrupt_and_refuse
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            shard.location.read_bytes()
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(proxy.seen) < 3


def test_any_mix_of_seeks_and_reads_matches_the_bytes(bucket, proxy, monkeypatch):
    monkeypatch.setattr("raycap.storage.remote._CHUNK", 1000)
    rng, faults = random.Random(0), random.Random(1)
    (bucket / "file").write_bytes(content := rng.randbytes(20_000))
    proxy.fault = lambda request: "cut" if faults.random() < 0.2 else None
    with (bucket / "file").open() as file:
        for _ in range(60):
            if rng.random() < 0.3:
                file.seek(rng.choice([0, rng.randrange(len(content))]))
            start, size = file.tell(), rng.randrange(3000)
            assert file.read(size) == content[start : start + size]


def test_a_file_that_changes_under_a_broken_read_is_refused(shard, proxy, endpoint):
    def replace_and_cut(request):
        if "Range" in request.headers:
            other = b"\1" * size
            servers.s3_client(endpoint).put_object(Bucket=name, Key="data/0.tar", Body=other)
        return "cut" if request.command == "GET" and "Range" not in request.headers else None

    size, name = shard.location.info().size, shard.location.parent.parent.name
    proxy.fault = replace_and_cut
    with pytest.raises(RaycapError, match="changed while it was being read"):
        list(read_shard(shard))


def test_retries_end_with_the_cause(shard, proxy, monkeypatch):
    monkeypatch.setenv("RAYCAP_RETRY_SECONDS", "0.1")
    proxy.fault = lambda request: "busy"
    with pytest.raises(RaycapError, match=r"gave up after .* answers 503"):
        list(read_shard(shard))


def test_a_large_file_goes_up_in_parts_through_faults(bucket, proxy, monkeypatch):
    monkeypatch.setattr(s3, "_PART_BYTES", 5 << 20)
    calls = itertools.count()
    proxy.fault = lambda request: "busy" if request.command == "PUT" and not next(calls) else None
    (bucket / "large").write_bytes(content := random.Random(0).randbytes(11 << 20))
    assert sum("partNumber" in path for _, path in proxy.seen) == 4
    assert (bucket / "large").read_bytes() == content


def test_a_cache_reads_the_same_from_s3(bucket, tmp_path):
    index = prepared_index(tmp_path, sizes=[300])
    index.save(Location.of(tmp_path))
    Location.of(tmp_path).copy_folder(bucket / "cache")
    there = DatasetIndex.load(bucket / "cache", "key").blocks("train")
    for local, remote in zip(index.blocks("train"), there, strict=True):
        assert local.read().parsed == remote.read().parsed
        assert (local.read().features == remote.read().features).all()


def test_a_missing_bucket_is_named(bucket):
    with pytest.raises(RaycapError, match="s3://no-such-bucket/shards: no such bucket"):
        find_shards("s3://no-such-bucket/shards")


def test_a_profile_gives_keys_and_endpoint(shard, proxy, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        f"[profile mine]\nendpoint_url = {proxy.url}\naws_access_key_id = {servers.KEY_ID}\n"
        f"aws_secret_access_key = {servers.SECRET}\n"
    )
    unset = dict.fromkeys(servers.aws_environment(""))
    change_settings(monkeypatch, **unset, AWS_CONFIG_FILE=f"{tmp_path}/config", AWS_PROFILE="mine")
    assert shard.location.is_file()
    change_settings(monkeypatch, AWS_PROFILE="other")
    with pytest.raises(RaycapError, match=r"profile \(other\) could not be found"):
        shard.location.is_file()


@only_minio
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "has no AWS credentials"),
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "were not accepted"),
    ],
)
def test_without_good_keys_only_public_files_open(
    shard, bucket, endpoint, monkeypatch, keys, cause
):
    change_settings(monkeypatch, **keys)
    with pytest.raises(RaycapError, match=f"{cause}.*AWS_PROFILE") as refusal:
        find_shards(f"{bucket}/data")
    assert servers.KEY_ID not in str(refusal.value)
    rule = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": ["s3:GetObject"]}
    policy = {
        "Version": "2012-10-17",
        "Statement": [rule | {"Resource": [f"arn:aws:s3:::{bucket.name}/*"]}],
    }
    servers.s3_client(endpoint).put_bucket_policy(Bucket=bucket.name, Policy=json.dumps(policy))
    [found] = find_shards(f"{bucket}/data/{{0..0}}.tar").shards
    assert [sample.key for sample in read_shard(found)] == KEYS
    with pytest.raises(RaycapError, match=cause):
        (bucket / "new").write_bytes(b"")


@only_minio
def test_a_missing_permission_is_named(shard, bucket, endpoint, monkeypatch):
    import boto3

    rule = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"]}
    policy = {"Version": "2012-10-17", "Statement": [rule | {"Resource": ["arn:aws:s3:::*"]}]}
    keys = boto3.client("sts", endpoint_url=endpoint).assume_role(
        RoleArn="arn:aws:iam::000000000000:role/reader",
        RoleSessionName="reader",
        Policy=json.dumps(policy),
    )["Credentials"]
    change_settings(
        monkeypatch,
        AWS_ACCESS_KEY_ID=keys["AccessKeyId"],
        AWS_SECRET_ACCESS_KEY=keys["SecretAccessKey"],
        AWS_SESSION_TOKEN=keys["SessionToken"],
    )
    assert shard.location.is_file()
    with pytest.raises(RaycapError, match=r"access denied.*s3:PutObject"):
        (bucket / "new").write_bytes(b"")


def test_only_a_machine_on_ec2_asks_for_its_role(tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)  # An S3 server's fixture may be alive.
    asked = []
    monkeypatch.setattr(
        "botocore.credentials.InstanceMetadataProvider.load", lambda _: asked.append(1)
    )
    monkeypatch.setattr(s3, "_EC2_MARKERS", {str(tmp_path / "vendor"): "amazon ec2"})
    assert s3._make_client(signed=True) is None and not asked
    (tmp_path / "vendor").write_text("Amazon EC2\n")
    assert s3._make_client(signed=True) is None and asked


def test_a_requester_pays_bucket_is_named_as_a_cause_and_can_be_paid_for(shard, proxy, monkeypatch):
    def respond(request, forward=proxy.respond):
        signed = "x-amz-request-payer" in request.headers.get("Authorization", "")
        return forward(request) if signed else (403, {}, b"")

    proxy.respond = respond
    with pytest.raises(RaycapError, match="set AWS_REQUEST_PAYER=requester"):
        list(read_shard(shard))
    change_settings(monkeypatch, AWS_REQUEST_PAYER="requester")
    assert [sample.key for sample in read_shard(shard)] == KEYS


def answer_first(proxy, is_chosen, status, body):
    """The first request that `is_chosen` gets this reply, and others the real server's."""
    real, chosen = proxy.respond, []

    def respond(request):
        if is_chosen(request) and not chosen:
            chosen.append(request)
            return status, {}, body.encode()
        return real(request)

    proxy.respond = respond
    return chosen


def error_body(code, message=""):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"


def test_an_empty_page_of_a_listing_does_not_hide_a_folder(bucket, monkeypatch):
    pages = [{"NextContinuationToken": "more"}, {"Contents": [{"Key": "data/a"}]}]
    monkeypatch.setattr(bucket.store.reader, "list_objects_v2", lambda **_: pages.pop(0))
    assert (bucket / "data").is_dir()


@pytest.mark.parametrize(
    ("code", "message", "cause"),
    [
        ("InvalidObjectState", "", "is archived"),
        ("AccessDenied", "not authorized to perform: kms:Decrypt on arn:aws:kms:x", "kms:Decrypt"),
    ],
)
def test_a_403_names_an_archive_or_a_key(bucket, proxy, code, message, cause):
    proxy.respond = lambda request: (403, {}, error_body(code, message).encode())
    with pytest.raises(RaycapError, match=cause):
        (bucket / "a").read_bytes()


def test_throttling_with_status_400_is_retried(bucket, proxy):
    body = error_body("KMS.ThrottlingException")
    throttled = answer_first(proxy, lambda request: request.command == "PUT", 400, body)
    (bucket / "a").write_bytes(b"content")
    assert throttled and (bucket / "a").read_bytes() == b"content"


def test_a_server_other_than_aws_is_sent_no_optional_checksum(bucket, proxy):
    headers = []
    proxy.fault = lambda request: headers.extend(map(str.lower, request.headers))
    (bucket / "a").write_bytes(b"content")
    assert headers and not [name for name in headers if "checksum" in name]
