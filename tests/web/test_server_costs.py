"""What one request may cost, and what becomes of one whose client has left."""

import asyncio
import threading

import pytest
import requests

from raycap.errors import Diverged
from raycap.models.generation import search
from raycap.models.out_of_memory import DeviceOutOfMemory
from raycap.web.server.uploads import read_settings
from tests.models.vlm.tiny import saved
from tests.served import noise, png, serving, tiny_model, unanswered
from tests.servers import wait_until

IMAGE = png(noise(0))


@pytest.fixture(scope="module", params=["skeleton_key", "vlm"])
def server(request, tmp_path_factory):
    is_vlm = request.param == "vlm"
    model = saved("qwen") if is_vlm else tiny_model("sentence", tmp_path_factory.mktemp("m") / "m")
    with serving(model) as (url, service):
        service.engine.tuned = service.engine.settings(max_tokens=8)
        yield url, service


@pytest.fixture
def steps(monkeypatch):
    """Counts the steps of all searches. Each waits until `steps.free` is set."""
    stop_if_asked = search.stop_if_asked

    def step():
        step.count += 1
        assert step.free.wait(60)
        stop_if_asked()

    step.count, step.free = 0, threading.Event()
    monkeypatch.setattr(search, "stop_if_asked", step)
    yield step
    step.free.set()


def post(url, **settings):
    return requests.post(f"{url}/caption", files={"image": IMAGE}, data=settings, timeout=60)


def finish_work(service):
    service.batcher._thread.submit(int).result()


def test_wide_beams_with_many_required_words_are_refused_before_any_work(server, steps):
    answer = post(server[0], require="dog,red,ball,grass", n_best=10)
    assert (answer.status_code, answer.json()["field"], steps.count) == (422, "n_best", 0)
    assert "with 4 required words or phrases, and 6 is the most" in answer.json()["detail"]


@pytest.mark.parametrize("costly", [{"require": "dog"}, {"n_best": 2}, {"skeleton_beam": 9}])
def test_a_costly_search_ends_at_the_limit_but_the_models_own_has_none(
    server, steps, monkeypatch, costly
):
    url, service = server
    monkeypatch.setattr(service.batcher, "max_seconds", 1e-9)
    steps.free.set()
    answer = post(url, **costly)
    assert (answer.status_code, steps.count) == (422, 1)
    assert "limit of 1e-09 seconds" in answer.json()["detail"]
    assert post(url, skeleton_gamma=1, skeleton_beam=1).ok


@pytest.mark.parametrize("query", ["", "require=dog"])
def test_a_request_is_dropped_in_the_queue_or_in_mid_search_when_its_client_leaves(
    server, steps, query
):
    url, service = server
    steps.free.set()
    path = f"/caption/{post(url).json()['key']}?{query}"
    steps.free.clear()
    steps.count = 0
    with unanswered(url, path):
        wait_until(lambda: steps.count, 60, 0.01)
        with unanswered(url, path):
            wait_until(lambda: service.requests == 2, 60, 0.01)
    wait_until(lambda: service.requests == 0, 60, 0.01)
    steps.free.set()
    finish_work(service)
    assert steps.count == 1


def test_an_ordinary_request_waits_for_one_costly_search_only(server, steps):
    service, answered = server[1], []

    async def ask(name, *fields):
        await service.caption(IMAGE, read_settings(fields))
        answered.append(name)

    async def crowd():
        tasks = [asyncio.create_task(ask("costly", ("n_best", "2"))) for _ in range(3)]
        await asyncio.to_thread(wait_until, lambda: steps.count and len(batcher.costly) == 2)
        tasks.append(asyncio.create_task(ask("ordinary")))
        await asyncio.to_thread(wait_until, lambda: batcher.ordinary)
        steps.free.set()
        await asyncio.gather(*tasks)

    batcher = service.batcher
    asyncio.run(crowd())
    assert answered == ["costly", "ordinary", "costly", "costly"]


@pytest.mark.parametrize(("error", "status"), [(DeviceOutOfMemory("x"), 503), (Diverged("x"), 500)])
def test_the_servers_own_trouble_is_not_blamed_on_the_request(server, monkeypatch, error, status):
    def fail(*_):
        raise error

    monkeypatch.setattr(server[1].engine.model, "generate", fail)
    assert post(server[0], ban="dog").status_code == status
