"""Tokens, hosts and origins.

Foreign names are only ever sent as headers, to the test's own server on loopback.
"""

import pytest
import requests
from fastapi.testclient import TestClient

from raycap.errors import RaycapError
from raycap.web.server.access import lacks_token
from raycap.web.server.app import create_app
from raycap.web.server.schema import ServerOptions
from raycap.web.server.service import Service
from tests.served import noise, png, serving, tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model("sentence", tmp_path_factory.mktemp("run") / "model")


@pytest.fixture(scope="module")
def url(model):
    with serving(model, allow_host=["https://Proxy.example:8443/app", "*.team.example"]) as served:
        yield served[0]


def post(url, **headers):
    return requests.post(f"{url}/caption", files={"image": png(noise(0))}, headers=headers)


@pytest.mark.parametrize(
    "host",
    [
        "other.example",
        "localhost.other.example",
        "127.0.0.1.other.example:80",
        "192.0.2.1",
        "[",
        "",
    ],
)
def test_a_foreign_host_is_refused_on_every_route(url, host):
    for path in ("", "model", "health", "openapi.json", "page/main.js", "caption/key"):
        assert requests.get(f"{url}/{path}", headers={"Host": host}).status_code == 403
    answer = post(url, Host=host, Origin=f"http://{host}")
    assert answer.status_code == 403 and "--allow-host" in answer.json()["detail"]
    assert answer.headers["X-Content-Type-Options"] == "nosniff"


@pytest.mark.parametrize(
    "origin", ["https://other.example", "null", "http://127.0.0.1:1", "http://notproxy.example"]
)
def test_a_foreign_origin_is_refused(url, origin):
    answer = post(url, Origin=origin)
    assert answer.status_code == 403 and answer.json()["detail"].startswith(f"Origin: '{origin}'")


@pytest.mark.parametrize(
    "host",
    ["localhost", "LOCALHOST:9", "app.localhost:9", "[::1]:9", "127.0.1.1", "a.team.example"],
)
def test_local_and_allowed_names_work_with_their_own_origin_or_none(url, host):
    assert post(url, Host=host).ok and post(url, Host=host, Origin=f"http://{host}").ok


def test_a_proxy_may_pass_its_name_on_or_replace_it(url):
    assert post(url, Host="proxy.example", Origin="https://proxy.example").ok
    assert post(url, Origin="https://proxy.example").ok


def test_a_token_guards_all_but_the_page_and_health_and_replaces_those_checks(model):
    with serving(model, token="s3cret") as (url, service):
        for path in ("", "health", "page/main.js"):
            assert requests.get(f"{url}/{path}").ok
        for path in ("model", "openapi.json", "caption/key", "dials/health", "model?token=s3cret"):
            assert requests.get(f"{url}/{path}").status_code == 401
        for given in ("", "Bearer", "Bearer s3cre", "Bearer s3crét", "Basic s3cret", "s3cret"):
            answer = post(url, Authorization=given)
            assert (answer.status_code, answer.json()["field"]) == (401, "token")
            assert answer.headers["WWW-Authenticate"] == "Bearer" and "s3cret" not in answer.text
        assert post(url, Authorization="bearer s3cret", Host="other.example").ok
    assert "s3cret" not in repr(service.options)


def test_only_a_host_that_is_known_to_be_loopback_does_without_a_token():
    options = ServerOptions(model="m")
    assert not any(lacks_token(options, x) for x in ("127.0.0.1", "::1", "LocalHost"))
    assert all(lacks_token(options, x) for x in ("0.0.0.0", "::", "", "192.0.2.1", "box", None))


def test_without_a_token_what_arrives_from_the_network_is_refused(model):
    app = create_app(Service(ServerOptions(model=str(model)), "cpu"))
    client = TestClient(app, "http://192.0.2.1")  # It calls the application, and opens no socket.
    answer = client.get("/model", headers={"Host": "localhost"})
    assert answer.status_code == 403 and "RAYCAP_TOKEN" in answer.text


def test_the_token_may_come_from_the_environment_and_no_message_shows_it(monkeypatch):
    monkeypatch.setenv("RAYCAP_TOKEN", "s3cret\n")
    assert ServerOptions(model="m").token == "s3cret"
    monkeypatch.setenv("RAYCAP_TOKEN", "")
    assert ServerOptions(model="m").token is None
    monkeypatch.setenv("RAYCAP_TOKEN", "my s3cret")
    with pytest.raises(RaycapError, match="token: it must fit an HTTP header") as raised:
        ServerOptions.checked({"model": "m"}, "serve")
    assert "s3cret" not in str(raised.value)


def test_an_allowed_host_needs_a_name():
    with pytest.raises(RaycapError, match="'https://' names no host"):
        ServerOptions.checked({"model": "m", "allow_host": ["https://"]}, "serve")
