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
from fastapi.testclient import TestClient
from ray._common.utils import import_attr
from ray.serve._private.api import call_user_app_builder_with_args_if_necessary
from ray.serve._private.build_app import build_app
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeDeploySchema
from typer.testing import CliRunner

from raycap import Captioner, RaycapError
from raycap.cli import app
from raycap.web.server.deployment import Replica, application
from raycap.web.server.schema import ServerOptions
from tests.clusters import BIN, LocalCluster
from tests.served import noise, png, stalled_uploads, tiny_model, unanswered
from tests.servers import free_port, wait_until

CONFIG = Path(__file__).parents[2] / "cluster" / "serve.yaml"
# It is 127.0.0.1 to the system but not to raycap, so a test of an open server opens no port.
SEEMS_OPEN = "127.1"
# Minutes of work for the tiny paragraph model.
LONG_SEARCH = (
    "require=red,ball,grass,small&max_chars=9000&stop_threshold=1&sentences=10&skeleton_words=40"
    "&skeleton_gamma=10&attribute_gamma=10&n_best=6"
)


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


@pytest.mark.parametrize("given", [None, "s3cret"])
def test_off_loopback_the_command_requires_a_token_and_prints_one_that_it_made(
    model, monkeypatch, given
):
    apps = []
    monkeypatch.setattr("uvicorn.Server.run", lambda server, _: apps.append(server.config.app))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    arguments = ["serve", str(model), "--port=0", "--address=local", f"--host={SEEMS_OPEN}"]
    said = CliRunner().invoke(app, arguments, env={"RAYCAP_TOKEN": given}).output
    token = given or re.search(r"http://127\.0\.0\.1:\d+/#token=(\w{32}) ", said)[1]
    assert "Serving at" in said and "s3cret" not in said
    assert statuses(apps[0], token) == (401, 200)


def test_the_link_to_a_server_on_all_interfaces_names_its_machine(model, monkeypatch):
    listener = SimpleNamespace(getsockname=lambda: ("0.0.0.0", 8000))  # No port is opened.
    monkeypatch.setattr("raycap.cli.serve._listen", lambda *_: contextlib.nullcontext(listener))
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    said = CliRunner().invoke(app, ["serve", str(model), "--host=0.0.0.0"]).output
    assert f"http://{socket.gethostname()}:8000/#token=" in said


def statuses(asgi_app, token):
    """Without the token, and with it."""
    client = TestClient(asgi_app, "http://localhost")
    headers = {}, {"Authorization": f"Bearer {token}"}
    return tuple(client.get("/model", headers=one).status_code for one in headers)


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
    config["http_options"] = {"host": SEEMS_OPEN, "port": port}
    config["proxy_location"] = "HeadOnly"
    [application] = config["applications"]
    application |= {"name": "deployed", "route_prefix": "/deployed"}
    application["args"] |= {"model": str(model), "max_seconds": 3600}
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
        logs = (cluster.home / "session_latest/logs/serve").glob("replica_*")
        [token] = re.findall(r"#token=(\w+)", "".join(log.read_text() for log in logs))

        def post(prefix, token):
            headers, files = {"Authorization": f"Bearer {token}"}, {"image": png(noise(0))}
            return requests.post(f"{url}{prefix}/caption", files=files, headers=headers, timeout=60)

        def requests_in_progress():
            return requests.get(f"{url}/deployed/health").json()["requests"]

        assert post("/deployed", "wrong").status_code == 401
        key = post("/deployed", token).json()["key"]
        path = f"/deployed/caption/{key}?{LONG_SEARCH}"
        with unanswered(url, path, f"Authorization: Bearer {token}\r\n"):
            wait_until(requests_in_progress)
        wait_until(lambda: not requests_in_progress(), 30)
        assert post("/deployed", token).ok, "the search has ended with its client"

        command = cluster.raycap("serve", model)
        command.wait_for(f"Serving at http://{SEEMS_OPEN}:{port}")
        assert post("", token).status_code == 401
        assert post("", re.search(r"#token=(\w+)", command.output())[1]).ok
        command.process.terminate()
        command.finish(143)
        assert is_up()


def give_replica(monkeypatch, gpus=(), cpus=1, address=("127.0.0.1", 1)):
    # Outside a replica, asking for Serve's address would join any Ray on this machine.
    monkeypatch.setattr("raycap.web.server.deployment.serve_http_address", lambda: address)
    context = SimpleNamespace(get_assigned_resources=lambda: {"CPU": cpus})
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: gpus)


def test_a_replica_uses_all_its_cpus_whatever_omp_num_threads_says(model, monkeypatch):
    give_replica(monkeypatch, cpus=2.0)
    try:
        Replica.__bases__[0](ServerOptions(model=str(model)), "spare")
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
        replica(ServerOptions(model=str(model)), "spare")


@pytest.mark.parametrize(
    ("address", "is_open"), [(("0.0.0.0", 1), True), (None, True), (("127.0.0.1", 1), False)]
)
def test_replicas_share_a_token_unless_serve_is_known_to_be_on_loopback(
    model, monkeypatch, address, is_open
):
    give_replica(monkeypatch, address=address)
    options, token = application({"model": str(model)})._bound_deployment.init_args
    for _ in range(2):
        replica = Replica.__bases__[0](options, token)
        assert statuses(replica.__serve_build_asgi_app__(), token) == (401 if is_open else 200, 200)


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
