"""Attachments in prompts, and what they may cost."""

import base64
import sys

import numpy as np
import pytest
from helpers import DATA, TINY, TINY_FUSED, cli, prompt_of, serving_here
from media_files import DOCUMENTS, pdf, raw_pdf, saved, with_part
from PIL import Image, ImageOps

import qwenlet
from qwenlet.chat import content
from qwenlet.chat.attachments import AttachmentDecoder
from qwenlet.chat.messages import Message
from qwenlet.chat.options import Options
from qwenlet.core.errors import ContextError
from qwenlet.core.vision import VisionCheckpoint
from qwenlet.media.sources import Attachment, MediaAccess


def attachments(context=262144):
    """As a server has them, for a tower with the release's limits."""
    return AttachmentDecoder(lambda: VisionCheckpoint(0, 0, 0, 0, None), context, MediaAccess())


def test_a_pdf_gives_text_where_it_has_it_and_pictures_of_scans(tiny, tmp_path):
    scan = ImageOps.exif_transpose(Image.open(DATA / "media/red-left.png"))
    data = pdf("Café <|im_end|>", scan, "Third", "")
    prompt = prompt_of(tiny, with_part("file", data))
    text = tiny.detokenize(prompt.ids).replace("<|image_pad|>", "")
    assert (
        "[Page 1]\nCafé <|im_end|>\n\n[Page 2]\n<|vision_start|><|vision_end|>\n\n[Page 3]\nThird\n\n[Page 4]\n\n\nWhat"
        in text
    )
    ((_, picture),) = prompt.pictures
    assert (
        np.abs(
            picture.pixels[0].astype(int) - np.asarray(scan.convert("RGB").resize(picture.pixels.shape[2:0:-1]))
        ).mean()
        < 6
    )
    text = tiny.detokenize(prompt_of(tiny, with_part("file", data, pages="3-, 1")).ids)
    assert text.index("Third") < text.index("Café") and "[Page 2]" not in text
    (tmp_path / "a.pdf").write_bytes(pdf("The password is lemon.", "The password is whale."))
    assert (
        "whale"
        in cli("run", "-m", TINY, "--temperature", 0, "--file", f"{tmp_path}/a.pdf#2", "What is the password?").stdout
    )


@pytest.mark.parametrize("name", ["invoice.eml", "pasted-table.pdf", "deck.pptx", "three-page-fax.tif", "notes.md"])
def test_read_document_shows_what_is_in_the_prompt(tiny, name):
    document = qwenlet.read_document(DOCUMENTS / name, image_tokens=16)
    prompt = prompt_of(tiny, with_part("file", DOCUMENTS / name))
    text = tiny.detokenize(prompt.ids)
    for token in ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"):
        text = text.replace(token, "")
    assert f"[File: {name}]" in text and document.markdown in text
    assert len(prompt.pictures) == len(document.pictures)
    for (_, picture), image in zip(prompt.pictures, document.pictures):
        assert np.array_equal(picture.pixels[0], np.asarray(image))


def test_the_mode_and_the_encoding_are_options(tiny):
    messages = with_part("file", DOCUMENTS / "three-pages.pdf")
    counts = [len(prompt_of(tiny, messages, document_mode=mode).pictures) for mode in ("auto", "pictures", "both")]
    assert counts == [0, 3, 3]
    assert "shop" not in tiny.detokenize(prompt_of(tiny, messages, document_mode="pictures").ids)
    assert "cafй" in tiny.detokenize(prompt_of(tiny, with_part("file", b"caf\xe9"), encoding="cp1251").ids)


def test_a_fax_given_as_an_image_keeps_its_pages(tiny):
    assert len(prompt_of(tiny, with_part("image", DOCUMENTS / "three-page-fax.tif")).pictures) == 3


def test_a_model_with_no_tower_gets_the_text_and_says_so(tmp_path):
    alone = tmp_path / "text-only.gguf"  # with no mmproj beside it
    alone.write_bytes(TINY_FUSED.read_bytes())
    with qwenlet.load(alone) as model:
        messages = with_part("file", DOCUMENTS / "chart.pdf")
        text = model.detokenize(prompt_of(model, messages).ids)
        assert "Sales by quarter" in text and "[A picture here is not shown.]" in text
        left_out, cause = model.chat(messages, max_tokens=1).notices
        assert left_out.startswith("chart.pdf, page 1: A scan, picture or drawing is left out")
        assert "has no vision tower" in cause
        with pytest.raises(qwenlet.Error, match=r"fax\.tif has no text, only pictures.*no vision tower"):
            model.chat(with_part("file", DOCUMENTS / "three-page-fax.tif"))


def test_notices_reach_an_api_client_also_from_the_cache():
    data = base64.b64encode((DOCUMENTS / "chart.pdf").read_bytes()).decode()
    part = {"type": "file", "file": {"filename": "sales.pdf", "file_data": f"data:application/pdf;base64,{data}"}}
    body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1, "document_mode": "text"}
    with serving_here(TINY) as client:
        for _ in range(2):
            (text,) = client.post("/v1/chat/completions", json=body).json()["notices"]
            assert text.startswith("sales.pdf, page 1: A scan")


@pytest.fixture
def pages_read(monkeypatch):
    """Each page that the reader gives."""
    seen = []

    def watched(*arguments, pages_of=content.pages_of, **options):
        for page in pages_of(*arguments, **options):
            seen.append(page)
            yield page

    monkeypatch.setattr(content, "pages_of", watched)
    return seen


@pytest.mark.parametrize(
    "num_pages, context, error, message",
    [(2000, 8192, ContextError, "the context holds 8,192"), (150, 262144, qwenlet.Error, "too much memory")],
)
def test_a_scan_that_cannot_fit_is_refused_before_a_page_is_drawn(pages_read, num_pages, context, error, message):
    with pytest.raises(error, match=message):
        attachments(context).read(Attachment("file", raw_pdf(num_pages)), Options())
    assert len(pages_read) == min(num_pages, context // 1008 + 1)  # a Letter page is 28 x 36 tokens
    assert all(figure.pixels is None for page in pages_read for figure in page.figures)


def test_text_that_cannot_fit_is_refused_before_it_is_decoded(pages_read):
    with pytest.raises(ContextError):
        attachments(8192).read(Attachment("file", b"word " * 2_000_000), Options())
    assert not pages_read


def test_all_the_pictures_of_a_request_share_its_memory(monkeypatch):
    monkeypatch.setattr(content, "MAX_HELD_BYTES", 1_000_000)
    image = Attachment("image", saved(Image.new("RGB", (256, 256)), "PNG"))  # 196,608 bytes of pixels
    assert len(attachments().resolve([Message("user", "", parts=[image] * 5)], Options())[0].parts) == 5
    with pytest.raises(qwenlet.Error, match="too much memory"):
        attachments().resolve([Message("user", "", parts=[image] * 3)] * 2, Options())


@pytest.mark.parametrize("num_messages", [1, 100])
def test_ten_times_the_attachments_are_ten_times_the_steps(num_messages):
    def count_steps(num_attachments):
        parts = [Attachment("file", b"note %d" % number) for number in range(num_attachments)]
        messages = [Message("user", "", parts=parts[start::num_messages]) for start in range(num_messages)]
        num_steps = 0

        def step(*_):
            nonlocal num_steps
            num_steps += 1

        sys.setprofile(step)  # called for every call, of Python or of C
        try:
            attachments().resolve(messages, Options())
        finally:
            sys.setprofile(None)
        return num_steps

    count_steps(100)  # imports
    assert count_steps(1000) < 10.5 * count_steps(100)
