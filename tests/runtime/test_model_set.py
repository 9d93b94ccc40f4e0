"""Unloading and deleting a model beside its load and its replies."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import TINY_FUSED, serving_here, wait_for

from qwenlet.backends.native import NativeBackend
from qwenlet.core.parallel import Cancelled, cancelled_by
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.models import ModelLoader, ModelRemoved, ModelSet
from qwenlet.runtime.settings import Settings


@pytest.fixture
def loader(tmp_path):
    path = Path(shutil.copy(TINY_FUSED, tmp_path))
    return ModelLoader(path, lambda: 1, lambda backend: LoadedModel(Settings(model=path), MediaAccess(), backend))


@pytest.fixture
def models():
    with ModelSet(NativeBackend(1)) as models:
        yield models


def use(models, loader):
    with models.using(loader) as model:
        return model


def delete(models, path):
    with models.withdrawn(path):
        path.unlink()


def test_a_delete_waits_for_a_load_and_a_later_request_is_told(models, loader):
    loading = threading.Event()
    go_on = threading.Event()

    def held_up(backend):
        loading.set()
        go_on.wait()
        return loader.load(backend)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(use, models, replace(loader, load=held_up))
        loading.wait()
        was_unloaded = models.unload(loader.path)
        deleting = pool.submit(delete, models, loader.path)
        wait_for(lambda: models._withdrawn)
        later = pool.submit(use, models, loader)
        go_on.set()
    assert not was_unloaded and first.result().facts.context and deleting.result() is None
    assert isinstance(later.exception(), ModelRemoved)
    assert not models.residents() and not loader.path.exists()


def test_after_an_unload_new_requests_get_a_fresh_model_while_the_old_one_finishes(models, loader):
    with models.using(loader) as old:
        assert not models.unload(loader.path)
        new = use(models, loader)
        assert new is not old and old.encode("Hi") == new.encode("Hi")
    wait_for(lambda: [resident.model for resident in models.residents()] == [new])


def test_a_delete_whose_client_leaves_deletes_nothing(models, loader):
    left = threading.Event()
    left.set()
    with models.using(loader), cancelled_by(left), pytest.raises(Cancelled):
        delete(models, loader.path)
    assert use(models, loader).facts.context


def test_a_model_whose_files_have_gone_is_a_404(loader):
    with serving_here(loader.path) as client:
        loader.path.unlink()
        response = client.post("/v1/completions", json={"prompt": "Hi"})
    assert response.status_code == 404 and "deleted" in response.text
