"""The default tower stays within 1% of the F32 one, which test_vision.py compares with transformers."""

from functools import cache

import numpy as np
import pytest
from helpers import DATA, gpus
from PIL import Image
from towers import Unrotated, embeddings, error, vit, with_outliers

from qwenlet.backends.devices import open_backend
from qwenlet.backends.native import NativeBackend, _core

NOISE = np.random.default_rng(0).integers(0, 256, (96, 192, 3), np.uint8)
SHAPES = {
    "whole blocks": (128, 512, 2, 4),
    "heads and an FFN that are padded, as the 9B's": (384, 208, 8, 3),
    "a width that is not whole blocks": (96, 128, 2, 4),
}


def backend_named(name):
    return NativeBackend(2, name) if name in _core.instruction_sets() else open_backend(name, 1)


@cache
def seeded(shape):
    checkpoint = with_outliers(*SHAPES[shape], seed=0)
    return checkpoint, embeddings(NativeBackend(2), checkpoint, [NOISE], exact=True)[0]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("backend", [*_core.instruction_sets(), "torch-cpu", "mlx-cpu", *gpus()])
def test_weights_with_outliers(backend, shape):
    checkpoint, exact = seeded(shape)
    [rounded] = embeddings(backend_named(backend), checkpoint, [NOISE])
    assert 0 < error(rounded, exact) <= 0.01


@pytest.mark.slow
def test_the_real_vit_on_photos_and_a_page():
    from sklearn.datasets import load_sample_images

    page = Image.open(DATA / "documents/three-page-fax.tif").convert("RGB")
    images = [image.resize((256, 256)) for image in (*map(Image.fromarray, load_sample_images().images), page)]
    checkpoint = vit()
    expected = embeddings(NativeBackend(), checkpoint, images, exact=True, kind=Unrotated)
    for name in [*_core.instruction_sets(), "torch-cpu", *gpus()]:
        actual = embeddings(backend_named(name), checkpoint, images, kind=Unrotated)
        errors = list(map(error, actual, expected))
        print(name, *(f"{each:.2%}" for each in errors))
        assert max(errors) <= 0.01, name
