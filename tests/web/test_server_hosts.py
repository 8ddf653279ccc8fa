"""Foreign names are only ever sent as headers, to the test's own server on loopback."""

import pytest
import requests

from raycap.errors import RaycapError
from raycap.web.server.schema import ServerOptions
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


def test_a_server_that_is_open_to_the_network_checks_neither(model):
    with serving(model, "0.0.0.0") as (url, _):
        assert post(url, Host="other.example", Origin="https://third.example").ok


def test_an_allowed_host_needs_a_name():
    with pytest.raises(RaycapError, match="'https://' names no host"):
        ServerOptions.checked({"model": "m", "allow_host": ["https://"]}, "serve")
