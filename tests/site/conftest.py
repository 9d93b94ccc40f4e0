import os
import shutil
from pathlib import Path

import pytest
from helpers import TINY

from qwenlet.runtime.settings import Settings
from qwenlet.site.compiler import cache_folder, compiled_modules
from qwenlet.site.folder import write_site

KEPT_MODULES = Path(os.environ.get("QWENLET_TEST_WASM") or Path(__file__).parents[2] / "build/wasm")


@pytest.fixture(scope="session")
def wasm_modules(own_home):
    """Compiles with warnings as errors, once for all workers and runs, and puts the result in the tests' home."""
    modules = compiled_modules(KEPT_MODULES, strict=True)
    cache_folder().mkdir(exist_ok=True)
    for path in KEPT_MODULES.glob("*.wasm"):
        shutil.copy(path, cache_folder())
    return modules


@pytest.fixture(scope="session")
def tiny_site(wasm_modules, tmp_path_factory):
    """The folder of a site of the tiny model, at its stored precision and with its vision tower. Do not change it."""
    return write_site(Settings(model=TINY, quant="none"), tmp_path_factory.mktemp("site")).path
