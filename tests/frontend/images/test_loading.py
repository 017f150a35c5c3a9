"""Where images may come from, their limits, and the cache. A fake processor shows what it got."""

import asyncio
import os
import struct
import threading
import time
import tracemalloc
import zlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from tests.support.images import data_url, file_of, image_host, part, user
from tests.support.vision import picture
from tokenmill import ChatPrompt, EngineArgs
from tokenmill.config.images import media_domains
from tokenmill.errors import ConfigError, ContextLengthError, InvalidRequestError, OverloadedError
from tokenmill.frontend.images.loading import ImageLoader
from tokenmill.frontend.runtime.threads import PreparationThreads
from tokenmill.messages.media import Media
from tokenmill.models.towers.images import ProcessedImage

A, B, C = (picture(seed=seed) for seed in range(3))
PNG, PIXEL_BYTES = file_of(A), 90 * 60 * 3


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


class Loader:
    def __init__(self, max_model_len=1000, **options):
        self.processed = 0
        self._loader = ImageLoader(EngineArgs("unused", **options), self, max_model_len)
        self._threads = PreparationThreads(lambda: None)

    def process(self, image, digest):
        self.processed += 1
        return ProcessedImage("", [Media(digest, 10, 10, data=np.asarray(image))])

    def load(self, *parts, kept="all", salt=None):
        _, images = self._loader.load(ChatPrompt([user(*parts)], cache_salt=salt), kept)
        return [image.pieces[0] for image in images]

    async def load_async(self, *parts):
        _, images = await self._loader.load_async(ChatPrompt([user(*parts)]), "all", self._threads)
        return [image.pieces[0] for image in images]

    def refusal(self, *parts):
        with pytest.raises(InvalidRequestError) as caught:
            self.load(*parts)
        assert caught.value.param == f"messages[0].content[{len(parts) - 1}]"
        assert str(caught.value).startswith(caught.value.param)
        return str(caught.value)


def test_every_form_of_one_image_has_one_digest():
    url = data_url(A)
    forms = [
        part(A),
        part(data_url(file_of(A, "BMP"))),
        {"type": "image_url", "image_url": url},
        {"image_url": url},
        {"type": "input_image", "image_url": url, "detail": "high"},
        {"type": "image_pil", "image_pil": A},
        {"image_pil": A},
        {"type": "image", "image": np.asarray(A)},
        {"type": "image", "image": PNG},
        {"type": "image", "url": url},
    ]
    loaded = Loader().load(*forms)
    assert len(loaded) == len(forms)
    assert all(np.array_equal(media.data, A) for media in loaded)
    assert len({media.digest for media in loaded}) == 1


def test_two_images_never_share_a_digest():
    loader, turned = Loader(), Image.frombytes("RGB", (60, 90), A.tobytes())
    same_uuid = [part(image) | {"uuid": "one"} for image in (A, B, turned)]
    loaded = loader.load(*same_uuid) + loader.load(part(A), salt="another tenant")
    assert len({media.digest for media in loaded}) == loader.processed == 4
    assert "no uuid" in loader.refusal({"type": "image_url", "image_url": None, "uuid": "one"})


def test_low_detail_shrinks_an_image():
    loader, large = Loader(), Image.new("RGB", (1024, 256))
    loaded = loader.load(part(large), part(large, detail="low"))
    assert [media.data.shape for media in loaded] == [(256, 1024, 3), (128, 512, 3)]
    assert "detail must be" in loader.refusal(part(A, detail="tiny"))


def test_a_later_turn_decodes_only_its_new_image():
    loader = Loader()
    first = loader.load(part(A), part(B), part(A))
    assert loader.processed == 2
    with mock.patch.object(Image, "open", wraps=Image.open) as opened:
        second = loader.load(part(A), part(B), part(C))
    assert (opened.call_count, loader.processed, second[:2]) == (2, 3, first[:2])


def test_the_cache_forgets_the_least_recently_used():
    loader = Loader(mm_processor_cache_gb=2.5 * PIXEL_BYTES / 2**30)
    for image, processed in [(A, 1), (B, 2), (A, 2), (C, 3), (A, 3), (B, 4)]:
        loader.load(part(image))
        assert loader.processed == processed


def claiming(width, height):
    """A PNG whose header has this size, though its data is that of a small picture."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("options", "last", "cause"),
    [
        ({"limit_mm_per_prompt": {"image": 1}}, PNG, "at most 1 images"),
        ({"limit_mm_per_prompt": {"image": {"count": 1}, "video": 0}}, PNG, "at most 1 images"),
        ({"max_image_bytes": len(PNG)}, PNG + b"\0", "max_image_bytes"),
        ({"max_request_image_bytes": 2 * len(PNG) - 1}, PNG, "max_request_image_bytes"),
        ({"max_image_pixels": 90 * 60}, claiming(91, 60), "91 by 60 pixels"),
        ({}, claiming(1, 2**26), "no side may exceed 65536"),
        ({}, claiming(9000, 9000), "max_image_pixels"),
        ({}, claiming(10**5, 10**5), "max_image_pixels"),
        ({"max_request_image_pixels": 2 * 90 * 60 - 1}, PNG, "max_request_image_pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_are_checked_before_any_image_is_decoded(options, last, cause):
    loader = Loader(**options)
    assert cause in loader.refusal(part(A), part(last))
    assert loader.processed == 0
    assert len(loader.load(part(A))) == 1
    assert cause in loader.refusal(part(A), part(last))  # Whatever is cached.


def peak_memory(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_unpacked_headers_do_not_add_up():
    (notes := PngImagePlugin.PngInfo()).add_text("note", "a" * 10**6, zip=True)
    loader, parts = Loader(), [part(data_url(file_of(A, pnginfo=notes)))] * 30
    assert 10**6 < peak_memory(lambda: loader.load(*parts)) < 10**7


def test_a_url_of_escapes_takes_memory_like_its_length():
    loader, file = Loader(), PNG + bytes(200_000)
    url = "data:image/png," + "".join(f"%{byte:02x}" for byte in file)
    loader.load(part(B))
    assert peak_memory(lambda: loader.load(part(url))) < 12 * len(url)
    assert np.array_equal(loader.load(part(url))[0].data, A)


def test_the_context_bounds_the_images_that_are_kept():
    loader, parts = Loader(max_model_len=15), [part(A), part(B), part(C)]
    with pytest.raises(ContextLengthError, match=r"content\[1\] take 20 tokens"):
        loader.load(*parts)
    assert loader.processed == 2
    assert [bool(m.data.size) for m in loader.load(*parts, kept="start")] == [True, False, False]
    assert [bool(m.data.size) for m in loader.load(*parts, kept="end")] == [False, False, True]


def test_waiting_images_share_a_bound():
    async def run():
        loader = Loader(max_queued_image_bytes=PIXEL_BYTES, mm_processor_cache_gb=0)
        held = await loader.load_async(part(A), part(B), part(C))  # Alone, a request always fits.
        with pytest.raises(OverloadedError, match="max_queued_image_bytes"):
            await loader.load_async(part(A))
        del held[1:]
        assert len(await loader.load_async(part(A))) == 1

    asyncio.run(run())


def test_files_and_links_stay_within_their_folder(tmp_path):
    inside, outside = tmp_path / "photos", tmp_path / "photos-private"
    for folder in (inside, outside):
        folder.mkdir()
        (folder / "é b.png").write_bytes(PNG)
    (inside / "near.png").symlink_to(inside / "é b.png")
    (inside / "far.png").symlink_to(outside / "é b.png")
    (inside / "door").symlink_to(outside)
    (tmp_path / "alias").symlink_to(inside)
    os.mkfifo(inside / "pipe")
    assert "--allowed-local-media-path" in Loader().refusal(part(f"file://{inside}/near.png"))

    loader = Loader(allowed_local_media_path=tmp_path / "alias")
    for url in (
        (inside / "é b.png").as_uri(),
        f"file://{inside}/é b.png",
        f"file://localhost{inside}/near.png",
    ):
        assert np.array_equal(loader.load(part(url))[0].data, A)
    for path in ("far.png", "door/é b.png", "door/absent", "../photos-private/é b.png", "%2e%2e/x"):
        assert "outside allowed_local" in loader.refusal(part(f"file://{inside}/{path}"))
    for path, cause in [("pipe", "regular"), ("", "directory"), ("no", "No such"), ("%00", "null")]:
        assert cause in loader.refusal(part(f"file://{inside}/{path}"))
    assert "must begin with" in loader.refusal(part(str(inside / "near.png")))
    (inside / "é b.png").write_bytes(file_of(B))
    assert np.array_equal(loader.load(part(f"file://{inside}/near.png"))[0].data, B)


def test_urls_and_redirects_stay_within_their_hosts():
    with image_host({"/a": PNG}) as other:
        files = {"/a": PNG, "/b": file_of(B), "/near": "/a", "/far": f"http://{other.host}/a"}
        with image_host(files | {"/loop": "/loop", "/file": "file:///a", "/page": b"<p>"}) as own:
            base = f"http://{own.host}"
            assert "--allowed-media-domains" in Loader().refusal(part(f"{base}/a"))
            assert own.asked == []

            loader = Loader(allowed_media_domains=[own.host])
            loaded = loader.load(part(f"{base}/near"), part(C), part(f"{base}/b"))
            assert np.array_equal([media.data for media in loaded], [A, C, B])
            for url, cause in [
                (f"{base}/far", f"redirects to {other.host}, which is not among"),
                (f"http://{other.host}/a", "not among allowed_media_domains"),
                (f"http://{own.host}@{other.host}/a", "not among allowed_media_domains"),
                (f"http://localhost:{own.server_port}/a", "not among allowed_media_domains"),
                (f"{base}/file", "no web address"),
                (f"{base}/loop", "redirects more than 5 times"),
                (f"{base}/absent", "answered 404"),
                (f"{base}/page", "not a JPEG"),
                (f"https://{own.host}/a", "cannot fetch"),
                ("http://[", "cannot fetch|not among"),
            ]:
                refusal = loader.refusal(part(A), part(url))
                assert any(words in refusal for words in cause.split("|")), refusal
            assert other.asked == []
            for domain in ("127.0.0.1", "*"):
                assert Loader(allowed_media_domains=[domain]).load(part(f"{base}/far"))


def test_a_host_is_listed_as_urls_spell_it():
    assert media_domains(["Bücher.example:8443"]) == {"xn--bcher-kva.example:8443"}


def test_a_download_is_bounded_and_stalls_no_other_request():
    ended = threading.Event()

    def endless(chunk, pause):
        def answer(handler):
            handler.send_response(200)
            handler.end_headers()
            while not ended.wait(pause):
                handler.wfile.write(chunk)

        return answer

    async def run(base, loader):
        slow = [asyncio.create_task(loader.load_async(part(f"{base}/drip"))) for _ in range(8)]
        while len(host.asked) < len(slow):
            await asyncio.sleep(0.01)
        assert len(await loader.load_async(part(B), part(f"{base}/a"))) == 2
        assert not any(task.done() for task in slow)
        for task in slow:
            task.cancel()

    files = {"/a": PNG, "/drip": endless(b"a", 0.02), "/flood": endless(PNG, 0)}
    with image_host(files) as host:
        base, options = f"http://{host.host}", {"allowed_media_domains": [host.host]}
        try:
            asyncio.run(run(base, Loader(**options, media_fetch_timeout=60)))
            flooded = Loader(**options, max_image_bytes=2**16).refusal(part(f"{base}/flood"))
            assert "max_image_bytes" in flooded
            started, loader = time.monotonic(), Loader(**options, media_fetch_timeout=0.2)
            assert "within 0.2 seconds" in loader.refusal(part(f"{base}/drip"))
            assert time.monotonic() - started < 30
        finally:
            ended.set()


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_media_domains": ["https://example.com/"]},
        {"allowed_media_domains": "example.com"},
        {"allowed_local_media_path": __file__},
        {"limit_mm_per_prompt": {"image": -1}},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Loader(**options)
