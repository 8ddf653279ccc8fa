"""MinIO behind a proxy that can fail, with generated scenes in it as shards."""

import pytest

from raycap.config import DataConfig
from raycap.data.scenes import write_scenes
from raycap.stages.prepare.ingest import ingest
from raycap.storage import Location, location
from tests import servers


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    with (
        servers.minio(tmp_path_factory.mktemp("minio")) as endpoint,
        servers.proxy_to(endpoint) as proxy,
        pytest.MonkeyPatch.context() as patch,
    ):
        # The tests themselves look past the proxy, at what is really there.
        for name, value in servers.aws_environment(endpoint).items():
            patch.setenv(name, value)
        proxy.bucket = Location.of(servers.new_bucket(endpoint))
        proxy.environment = servers.aws_environment(proxy.url) | {"RAYCAP_RETRY_SECONDS": "300"}
        yield proxy
    location._remote_store.cache_clear()


@pytest.fixture(scope="package")
def scenes(tmp_path_factory):
    write_scenes(folder := tmp_path_factory.mktemp("data") / "scenes", 120, seed=0)
    return folder


@pytest.fixture(scope="package")
def shards(s3, scenes):
    ingest(str(scenes), s3.bucket / "shards", DataConfig(shard_size=16))
    return s3.bucket / "shards"
