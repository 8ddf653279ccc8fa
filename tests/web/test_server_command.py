"""`raycap serve` as users start it, here and on a cluster, and the Serve config for clusters."""

import contextlib
import ipaddress
import os
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
import requests
import torch
import yaml
from ray._common.utils import import_attr
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve._private.build_app import build_app
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeDeploySchema
from typer.testing import CliRunner

from raycap import Captioner, RaycapError
from raycap.cli import app
from raycap.web.server.deployment import Replica
from raycap.web.server.schema import ServerOptions
from tests.clusters import BIN, LocalCluster
from tests.served import noise, png, stalled_uploads, tiny_model
from tests.servers import free_port, wait_until

CONFIG = Path(__file__).parents[2] / "cluster" / "serve.yaml"


@pytest.fixture
def model(tmp_path):
    return tiny_model("paragraph", tmp_path / "model")


@pytest.fixture
def command(model, tmp_path):
    environment = {name: v for name, v in os.environ.items() if not name.startswith("RAY_")}
    environment |= {"HOME": str(tmp_path)}
    flags = ["--port=0", "--max-requests=8", "--max-upload-mb=1"]
    with (tmp_path / "log").open("w") as log:
        arguments = [sys.executable, "-m", "raycap", "serve", model.name, *flags]
        process = psutil.Popen(arguments, cwd=tmp_path, env=environment, stdout=log, stderr=log)
    yield process
    with contextlib.suppress(psutil.NoSuchProcess):
        process.terminate()
        process.wait(120)


def test_the_command_batches_refuses_keeps_to_loopback_and_ends(command, model, tmp_path):
    log = tmp_path / "log"
    wait_until(lambda: "Serving at" in log.read_text() or command.poll() is not None, 600)
    assert command.poll() is None, log.read_text()
    url = re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0]
    assert "<title>raycap" in requests.get(url).text

    def post(image, **settings):
        return requests.post(f"{url}/caption", files={"image": image}, data=settings, timeout=120)

    def crowd(images, **settings):
        with ThreadPoolExecutor(len(images)) as clients:
            return list(clients.map(lambda image: post(image, **settings), images))

    images = [png(noise(seed) // (seed % 7 + 1)) for seed in range(48)]
    *answers, junk = crowd([*images[:7], b"junk"])
    expected = [found.caption for found in Captioner.load(model).caption(images[:7])]
    assert [answer.json()["caption"] for answer in answers] == expected
    assert junk.status_code == 422
    assert post(bytes(3_000_000)).status_code == 413

    slow = {"skeleton_beam": 10, "skeleton_words": 40, "skeleton_gamma": 10, "sentences": 10}
    assert {answer.status_code for answer in crowd(images[7:], **slow)} == {200, 503}
    health = requests.get(f"{url}/health").json()
    assert health["requests"] == 0 and health["encoder_batches"] < health["images_encoded"]
    first = answers[0].json()
    alone = first | {"confidence": pytest.approx(first["confidence"], abs=1e-3)}
    assert requests.get(f"{url}/caption/{first['key']}").json() == alone

    assert requests.get(url, headers={"Host": "other.example"}).status_code == 403
    with stalled_uploads(url, 130):
        # Before their minute is up, which would free the server anyway.
        wait_until(lambda: requests.get(f"{url}/health", timeout=45).json()["uploads"] == 64, 45)
        wait_until(lambda: post(images[0]).ok, 45)

    family = command.children(recursive=True)
    links = [link for one in living([command, *family]) for link in one.net_connections()]
    ends = {end.ip.removeprefix("::ffff:") for it in links for end in (it.laddr, it.raddr) if end}
    assert ends and all(ipaddress.ip_address(ip).is_loopback for ip in ends), ends

    command.terminate()
    assert command.wait(120) == 143
    assert living(family) == []
    assert len(log.read_text().splitlines()) == 1


def test_on_a_cluster_it_is_a_serve_application_until_the_command_ends(model):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with LocalCluster({"RAY_AUTH_MODE": "token"}) as cluster:
        cluster.add_worker()
        command = cluster.raycap("serve", model, "--port", port, "--allow-host=proxy.example")
        command.wait_for(f"Serving at {url}")
        answer = requests.post(f"{url}/caption", files={"image": png(noise(0))}, timeout=120)
        assert answer.json()["caption"] == Captioner.load(model).caption(noise(0))[0].caption
        assert requests.get(url, headers={"Host": "other.example"}).status_code == 403
        assert "<title>raycap" in requests.get(url, headers={"Host": "proxy.example"}).text
        second = cluster.raycap("serve", model, "--port", port)
        assert "already serves an application named raycap" in second.finish(1)
        command.process.terminate()
        command.finish(143)
        with pytest.raises(requests.ConnectionError):
            requests.get(url)


def test_the_config_deploys_and_the_command_joins_that_serve(model, tmp_path):
    config, port = yaml.safe_load(CONFIG.read_text()), free_port()
    config["http_options"] = {"host": "127.0.0.1", "port": port}
    config["proxy_location"] = "HeadOnly"
    [application] = config["applications"]
    application |= {"name": "deployed", "route_prefix": "/deployed"}
    application["args"]["model"] = str(model)
    application["deployments"][0]["ray_actor_options"]["num_cpus"] = 0
    (file := tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    url = f"http://127.0.0.1:{port}"

    def is_up():
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{url}/deployed/health").ok

    with LocalCluster({}, dashboard=True) as cluster:
        cluster.add_worker()
        cluster.start(BIN / "serve", "deploy", file, "--address", cluster.dashboard).finish()
        wait_until(is_up, 600)
        assert "<title>raycap" in requests.get(f"{url}/deployed/").text
        assert requests.get(f"{url}/deployed/page/main.js").ok
        assert requests.get(f"{url}/deployed/", headers={"Host": "a.example"}).status_code == 403
        image = {"image": png(noise(0))}
        assert requests.post(f"{url}/deployed/caption", files=image).ok

        command = cluster.raycap("serve", model)
        command.wait_for(f"Serving at {url}")
        assert requests.post(f"{url}/caption", files=image).ok
        command.process.terminate()
        command.finish(143)
        assert is_up()


def give_replica(monkeypatch, gpus=(), cpus=1):
    context = SimpleNamespace(get_assigned_resources=lambda: {"CPU": cpus})
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: gpus)


def test_a_replica_uses_all_its_cpus_whatever_omp_num_threads_says(model, monkeypatch):
    give_replica(monkeypatch, cpus=2.0)
    try:
        Replica.__bases__[0](ServerOptions(model=str(model)))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(("given", "device"), [([], "cpu"), ([0], None)])
def test_a_replica_uses_a_gpu_only_if_ray_gave_it_one(model, monkeypatch, given, device):
    def load(models, chosen):
        raise LookupError(chosen)

    give_replica(monkeypatch, gpus=given)
    monkeypatch.setattr("raycap.web.server.service.load_engine", load)
    replica = Replica.__bases__[0]  # Without Serve's wrapper.
    with pytest.raises(LookupError, match=str(device)):
        replica(ServerOptions(model=str(model)))


def test_a_replica_gives_its_application_the_host_of_serve(model, monkeypatch):
    give_replica(monkeypatch)
    monkeypatch.setattr("raycap.web.server.deployment.serve_http_address", lambda: ("0.0.0.0", 1))
    monkeypatch.setattr("raycap.web.server.app.create_app", lambda service, host: host)
    replica = Replica.__bases__[0](ServerOptions(model=str(model)))
    assert replica.__serve_build_asgi_app__() == "0.0.0.0"


def living(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return found


def test_mistakes_are_named_before_serving(model):
    def mistake(*arguments):
        error = CliRunner().invoke(app, ["serve", "--port=0", *map(str, arguments)]).exception
        assert isinstance(error, RaycapError)
        return str(error)

    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:  # As Serve listens.
        port = taken.getsockname()[1]
        assert f":{port}: cannot listen there: Address already" in mistake(model, "--port", port)
    assert "batch_size: Input should be greater" in mistake(model, "--batch-size=0")
    assert "prompt: a skeleton_key model takes none" in mistake(model, "--prompt=Describe it.")
    assert "cannot find a free port on a cluster" in mistake(model, "--address=127.0.0.1:1")
    assert "holds no trained model" in mistake(model / "typo")
    (model / "encoder" / "model.safetensors").write_bytes(b"cut")
    assert "the encoder cannot be loaded" in mistake(model)


def test_the_cluster_config_is_valid_and_builds_its_application():
    written = yaml.safe_load(CONFIG.read_text())
    [application] = ServeDeploySchema.model_validate(written).applications
    builder = import_attr(application.import_path)
    built = call_user_app_builder_with_args_if_necessary(builder, application.args)
    [deployment] = build_app(built, name=application.name).deployments
    [override] = application.deployments
    assert override.name == deployment.name

    # Serve passes over keys that it does not know.
    entry = written["applications"][0]
    for keys, schema in [(entry, application), (entry["deployments"][0], override)]:
        assert set(keys) <= set(type(schema).model_fields)
    assert set(override.autoscaling_config) <= set(AutoscalingConfig.model_fields)
    scaling = AutoscalingConfig(**override.autoscaling_config)
    assert scaling.min_replicas < scaling.max_replicas
    most = application.args["max_requests"]
    assert scaling.target_ongoing_requests < most < deployment.max_ongoing_requests

    with pytest.raises(RaycapError, match="args: unknown setting 'batchsize'"):
        builder(application.args | {"batchsize": 2})
