"""Every module's products, in every stored type, against the gguf package's values."""

import json
import shutil

import numpy as np
import pytest
from matrices import random_matrix

from qwenlet.core import tensors
from qwenlet.core.ops import Traceable
from qwenlet.site.compiler import KERNELS
from qwenlet.site.folder import ModelFiles
from qwenlet.site.model import Part
from qwenlet.site.output import SiteFolder
from qwenlet.site.recording import Numbering, RecordingBackend

NUM_ROWS = 33
NUM_COLS = 512
# Each program's first output, as its bits, for each batch.
RUN_ALL = """async ({ manifest, read, origin }, [kernels, batches]) => {
  const { startModule } = await import(`${origin}/machine/module.js`);
  const { Core } = await import(`${origin}/machine/core.js`);
  const { text } = manifest.machine;
  const core = new Core(await startModule(manifest.machine, read, { kernels }), text.buffers.length);
  core.exports.start(1);
  const programs = await core.load(text, read);
  return Object.keys(text.programs).map((name) => batches.map(([x, prefill]) => {
    programs.setInput(0, x.length, x[0].length, (row, index) => row.set(x[index]));
    const rowAt = programs.run(name, { start: 0, num_tokens: x.length, prefill, pages: [], state: 0 });
    return x.map((_, index) => [...rowAt(index)].map(String));
  }));
}"""


@pytest.fixture
def products(in_worker, tiny_site, tmp_path):
    """Gives [matrix][batch]: the product in a browser. A batch is its rows, and whether they are of prefill."""

    def run(kernels, stored, batches):
        backend = RecordingBackend(1)
        matrices = enumerate(backend.matrices(stored))
        backend.compile_family({f"by {i}": Traceable(lambda ops, x, m=m: [ops.linear(x, m)], 1) for i, m in matrices})
        numbering = Numbering(1)
        programs = {name: numbering.program(recording) for name, recording in backend.families[0].items()}
        folder = shutil.copytree(tiny_site, tmp_path / "site")
        manifest = json.loads((folder / "model.json").read_bytes())
        part = Part({"programs": programs}, numbering.buffers)
        manifest["machine"]["text"] = ModelFiles(SiteFolder(folder)).write_part(part, "")
        (folder / "model.json").write_text(json.dumps(manifest))
        results = in_worker(folder, RUN_ALL, [kernels, [(x.tolist(), prefill) for x, prefill in batches]])
        return [[np.array(rows, np.float64) for rows in result] for result in results]

    return run


@pytest.mark.parametrize("kernels", KERNELS)
def test_products_are_exact_in_decode_and_close_in_prefill_up_to_the_extremes(products, kernels):
    rng = np.random.default_rng(0)
    cases = [(type_, byte) for type_ in tensors.TUNED_TYPES for byte in (None, 0x00, 0x80, 0xFF)]
    stored, values = zip(*(random_matrix(rng, type_, NUM_ROWS, NUM_COLS, byte) for type_, byte in cases))
    x = rng.integers(-127, 128, (13, NUM_COLS)) / 64
    x[:, ::32] = 127 / 64  # so that rounding to 8 bits loses nothing
    x[-2:] = [[1], [-1]]
    batches = [(x[-1:], False), (x[-4:], False), (x, False), (x, True), (x[:1], True)]
    for case, weights, results in zip(cases, values, products(kernels, stored, batches)):
        for (rows, prefill), result in zip(batches, results):
            # Prefill rounds weights to a share of their type's whole range, however small the levels are.
            spread = values[cases.index((case[0], None))] if prefill else 0
            bound = (1e-3 if prefill else 1e-5) * (np.abs(rows) @ np.maximum(np.abs(weights), np.abs(spread)).T).max()
            assert np.abs(result - rows @ weights.T).max() <= bound, (case, len(rows), prefill)


def test_every_half_becomes_its_float(products):
    halves = np.arange(1 << 16, dtype="<u2").reshape(-1, 1)
    stored = tensors.StoredTensor(tensors.F16, halves.shape, lambda first, last: halves[first:last].view(np.uint8))
    [[result]] = products("plain", [stored], [(np.ones((1, 1)), False)])
    assert np.array_equal(result, halves.view("<f2").T.astype(np.float64), equal_nan=True)
