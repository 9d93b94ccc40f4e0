"""The life of a loaded model."""

import gc
import subprocess
import sys
import threading
import weakref

import psutil
import pytest
from helpers import CASES, DATA, MMPROJ, TINY_GGUF, ask, parts_of

import qwenlet
from qwenlet.chat.options import ChatKeywords, Options
from qwenlet.media.sources import MediaAccess
from qwenlet.runtime.loaded import LoadedModel
from qwenlet.runtime.settings import LoadKeywords, Settings

PICTURE = [{"role": "user", "content": [{"image": str(DATA / "media/red-left.png")}, "What is in the picture?"]}]


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def use_every_part(model):
    model.chat(PICTURE, image_tokens=16, max_tokens=2)
    model.chat("Count to 3.", schema={"const": 7})
    ask(model, CASES["tool-result"])
    model.logits([1, 2, 3])
    with pytest.raises(qwenlet.Error):
        model.chat("Hi", logit_bias={5000: 1})


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_closing_frees_the_weights_without_the_garbage_collector(device, tmp_path, no_collector):
    model = qwenlet.load(TINY_GGUF, mmproj=MMPROJ, cache_dir=tmp_path, device=device)
    use_every_part(model)
    engine = parts_of(model).engine
    owned = [engine, engine.decoder, engine.decoder.backend, engine.pool, engine.cache, parts_of(model).tower.get()]
    references = list(map(weakref.ref, owned))
    del engine, owned
    model.close()
    assert [reference() for reference in references] == [None] * len(references)


def load_twenty_models():
    gc.disable()
    closed, sizes = [], []
    num_threads = threading.active_count()
    for _ in range(20):
        with qwenlet.load(TINY_GGUF, mmproj=MMPROJ) as model:
            use_every_part(model)
        closed.append(model)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[4] < 3 * TINY_GGUF.stat().st_size  # a leak would be 15 times the weights
    assert threading.active_count() <= num_threads


def test_twenty_models_in_turn_leave_memory_and_threads_flat():
    """In a new process, since the heap that other tests have freed becomes resident again at random."""
    script = "import runpy, sys; runpy.run_path(sys.argv[1])['load_twenty_models']()"
    done = subprocess.run([sys.executable, "-c", script, __file__], cwd=DATA.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_model_that_is_dropped_stops_its_engine(no_collector):
    model = qwenlet.load(TINY_GGUF)
    engine = weakref.ref(parts_of(model).engine)
    del model
    assert engine() is None


def test_messages_name_no_file_unless_that_is_allowed():
    model = LoadedModel(Settings(model=TINY_GGUF), MediaAccess())
    with model, pytest.raises(qwenlet.Error, match="may not be read"):
        model.prepare_chat(PICTURE, Options())


def test_a_prepared_request_can_be_submitted_again_and_as_several_choices(tiny):
    prepared = tiny._loaded.prepare_chat("Hi", Options(regex="[a-z]{8}", temperature=50, top_k=0, seed=1))
    replies = tiny._loaded.generate([prepared, prepared, prepared.for_choice(1)])
    assert all(len(reply.content) == 8 for reply in replies)
    assert replies[0].content == replies[1].content != replies[2].content


def test_editors_are_shown_every_option_and_setting():
    options = {field.alias or name for name, field in Options.model_fields.items()}
    assert options == {"tools", *ChatKeywords.__annotations__}
    assert set(Settings.model_fields) == {"model", "quant", "threads", *LoadKeywords.__annotations__}
