"""Reads, checks, decodes and processes a request's images, in that order.

Every image is measured before any is decoded, so a request past a limit costs little.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from tokenmill.config.args import EngineArgs
from tokenmill.config.images import image_count_limit, media_domains, media_folder
from tokenmill.errors import ContextLengthError, InvalidRequestError, OverloadedError
from tokenmill.frontend.cancellation import check_cancelled
from tokenmill.frontend.images.cache import CachedImage, ImageCache, data_bytes
from tokenmill.frontend.images.inputs import ImageInput, split_images
from tokenmill.frontend.images.sources import read_data_url, read_file_url, scheme_of
from tokenmill.frontend.runtime.threads import Lane, PreparationThreads, lane_for
from tokenmill.frontend.types.prompts import ChatPrompt
from tokenmill.frontend.types.sampling_params import SamplingParams
from tokenmill.models.towers.images import ImageProcessor, ProcessedImage

if TYPE_CHECKING:
    from tokenmill.frontend.images.fetching import Fetcher

Kept: TypeAlias = Literal["all", "start", "end"]
"""Which part of a prompt is used, if it is longer than the context."""
Loaded: TypeAlias = tuple[object, Sequence[ProcessedImage]]
"""A prompt without its images, and those."""

_DOWNLOADS_AT_ONCE = 4
_MAX_SIDE = 2**16
"""A resizing filter takes memory by the length of a side: gigabytes for one row of 2**26 pixels."""


def kept_part(params: SamplingParams) -> Kept:
    if params.truncate_prompt_tokens is None:
        return "all"
    return "start" if params.truncation_side == "right" else "end"


def why_no_images(args: EngineArgs) -> str:
    """For a model that has no loader."""
    if args.language_model_only:
        return "this model was loaded with language_model_only, so it takes no image"
    if not image_count_limit(args.limit_mm_per_prompt):
        return "limit_mm_per_prompt allows no image"
    return "this model reads only text, and takes no image"


class ImageLoader:
    """Of a model that takes images. Safe to use from several threads and asyncio loops."""

    def __init__(self, args: EngineArgs, processor: ImageProcessor, max_model_len: int) -> None:
        self.args, self.processor, self.max_model_len = args, processor, max_model_len
        self.folder = media_folder(args.allowed_local_media_path)
        self.cache = ImageCache(int(args.mm_processor_cache_gb * 2**30))
        self._most = image_count_limit(args.limit_mm_per_prompt)
        self._fetcher: Fetcher | None = None
        if domains := media_domains(args.allowed_media_domains):
            from tokenmill.frontend.images import fetching  # The client is slow to import.

            self._fetcher = fetching.Fetcher(domains)

    def load(self, prompt: object, kept: Kept) -> Loaded:
        """In the calling thread. Raises `InvalidRequestError`, which names the image."""
        job = self._job(prompt)
        if job.remote:
            import asyncio  # `LLM` starts sooner without it.

            with ThreadPoolExecutor(1) as thread:  # The caller's may be running an event loop.
                thread.submit(asyncio.run, job.download(self._fetcher_for(job))).result()
        job.measure()
        for step in job.steps(kept):
            step()
        return job.prompt, job.images

    async def load_async(self, prompt: object, kept: Kept, threads: PreparationThreads) -> Loaded:
        """`load`. Each image queues anew for a thread, so other requests get theirs in between."""
        if lane_for(prompt) is Lane.SHORT:
            job = self._job(prompt)
        else:  # It may have a great many parts.
            job = await threads.run(Lane.MEDIUM, functools.partial(self._job, prompt))
        if job.items:
            async with AsyncExitStack() as stack:
                if job.remote:
                    fetcher = self._fetcher_for(job)
                    await stack.enter_async_context(fetcher.turn())
                    self._check_room(job)
                    await job.download(fetcher)
                await threads.run(Lane.MEDIUM, job.measure)
                for step in job.steps(kept):
                    await threads.run(Lane.IMAGES, functools.partial(self._if_room, job, step))
        return job.prompt, job.images

    def _if_room(self, job: "_Job", step: Callable[[], None]) -> None:
        self._check_room(job)
        step()

    def _check_room(self, job: "_Job") -> None:
        """A tiny file can become megabytes, so the bytes of waiting bodies do not bound this."""
        others = self.cache.uncached_bytes - sum(map(data_bytes, job.images))
        if others > (most := self.args.max_queued_image_bytes):
            job.images.clear()  # A traceback would keep them alive.
            raise OverloadedError(
                f"the images of unfinished requests take more than {most} bytes "
                "(max_queued_image_bytes); try again later"
            )

    def _job(self, prompt: object) -> "_Job":
        excess = f"a prompt may have at most {self._most} images (limit_mm_per_prompt)"
        return _Job(self, *split_images(prompt, self._most, excess, self.args.mm_processor_kwargs))

    def _fetcher_for(self, job: "_Job") -> "Fetcher":
        with _naming(job.remote[0]):
            if self._fetcher is None:
                raise InvalidRequestError(
                    "fetching a URL needs allowed_media_domains (--allowed-media-domains); "
                    "or send the image as a data URL"
                )
            return self._fetcher


@dataclass
class _Item:
    given: ImageInput
    file: bytes | None = None
    """From its download or its measuring, until it is decoded. It does not stay open that long,
    since a header of kilobytes can unpack to 64 MB."""
    key: bytes | None = None
    """In the cache, for a file. Other images are known only by their pixels."""
    file_bytes: int = 0
    cached: CachedImage | None = None

    @property
    def url(self) -> str:
        """Empty for an image that is given in another way."""
        return self.given.source if isinstance(self.given.source, str) else ""


class _Job:
    """The images of one prompt. Its methods are called in their order, from any threads."""

    def __init__(self, loader: ImageLoader, prompt: object, inputs: Sequence[ImageInput]) -> None:
        self.prompt, self.items = prompt, [_Item(each) for each in inputs]
        self.remote = [item for item in self.items if scheme_of(item.url) in ("http", "https")]
        self.images: list[ProcessedImage] = []
        """Whole once `steps` has ended."""
        self._loader, self._args = loader, loader.args

    async def download(self, fetcher: "Fetcher") -> None:
        waiting, received = iter(self.remote), 0

        async def work() -> None:
            nonlocal received
            for item in waiting:
                data = bytearray()
                with _naming(item):
                    async with aclosing(fetcher.chunks(client, item.url)) as chunks:
                        async for chunk in chunks:
                            data += chunk
                            received += len(chunk)
                            self._check_bytes(len(data), received)
                item.file = bytes(data)

        import asyncio

        seconds = self._args.media_fetch_timeout
        try:
            async with (
                asyncio.timeout(seconds),
                fetcher.client() as client,
                asyncio.TaskGroup() as tasks,
            ):
                for _ in range(_DOWNLOADS_AT_ONCE):
                    tasks.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        except TimeoutError:
            for late in (item for item in self.remote if item.file is None):
                with _naming(late):
                    raise InvalidRequestError(
                        f"{late.url!r:.200} did not arrive within {seconds:g} seconds "
                        "(media_fetch_timeout)"
                    ) from None

    def measure(self) -> None:
        """Find the images that are cached, and check the sizes of all."""
        total_bytes = total_pixels = 0
        for item in self.items:
            check_cancelled()
            with _naming(item):
                total_pixels += self._open(item)
                total_bytes += item.file_bytes
                self._check_bytes(item.file_bytes, total_bytes)
                if total_pixels > (most := self._args.max_request_image_pixels):
                    raise InvalidRequestError(
                        f"with this image the prompt has {total_pixels} pixels, but "
                        f"max_request_image_pixels allows {most}"
                    )
            if scheme_of(item.url) == "file":
                item.file = None  # It is read again in its turn, and takes no memory until then.

    def steps(self, kept: Kept) -> Iterator[Callable[[], None]]:
        """Yields the work for each image that is not cached, which must be done before the next.

        The context bounds the memory: past it, a prompt is refused, or its images lose their data.
        """
        tokens, limit = 0, self._loader.max_model_len
        for item in reversed(self.items) if kept == "end" else self.items:
            if item.cached is None:
                yield functools.partial(self._process, item)
            assert item.cached is not None
            text, pieces = item.cached.processed
            item.cached = None
            tokens += sum(piece.num_tokens for piece in pieces)
            if tokens > limit and kept == "all":
                excess = f"the images up to {item.given.name} take {tokens} tokens"
                raise ContextLengthError.of(limit, excess, item.given.name)
            if tokens > limit:
                pieces = [piece.without_data() for piece in pieces]
            self.images.append(ProcessedImage(text, pieces))
        if kept == "end":
            self.images.reverse()

    def _open(self, item: _Item) -> int:
        """Find it in the cache, or read its header. Returns the number of its pixels."""
        from tokenmill.frontend.images import decoding  # Pillow is slow to import.

        data = self._file_of(item)
        if data is None:
            return self._checked_pixels(*decoding.size_of(item.given.source))
        # A data URL is looked up as it is. It spends under 4 characters on a byte, however escaped.
        is_url = scheme_of(item.url) == "data"
        self._check_bytes(len(data) // 4 if is_url else len(data))
        item.key = self._hash((is_url, item.given.low_detail), data)
        if cached := self._loader.cache.get(item.key):
            item.cached, item.file_bytes = cached, cached.file_bytes
            return cached.pixels
        data = read_data_url(data) if is_url else data
        item.file_bytes = len(data)
        self._check_bytes(len(data))
        item.file = data
        return self._checked_pixels(*decoding.open_image(data).size)

    def _file_of(self, item: _Item) -> bytes | None:
        """Its bytes, or a data URL; None for an image that is given as pixels."""
        source = item.given.source
        if isinstance(source, bytes | bytearray):
            return bytes(source)
        if not isinstance(source, str):
            return None
        match scheme_of(source):
            case "data":
                return source.encode(errors="replace")
            case "file":
                return read_file_url(source, self._loader.folder, self._args.max_image_bytes + 1)
            case "http" | "https":
                data, item.file = item.file, None
                return data
        raise InvalidRequestError(
            "an image's URL must begin with data:image/png;base64, or the like, https://, http:// "
            f"or file://, got {source[:40]!r}"
        )

    def _process(self, item: _Item) -> None:
        from tokenmill.frontend.images import decoding

        cache = self._loader.cache
        with _naming(item):
            if scheme_of(item.url) == "file":
                self._open(item)
            file, item.file = item.file, None
            # The same image may have been processed while this one waited.
            item.cached = item.cached or (cache.get(item.key) if item.key else None)
            if item.cached:
                return
            image = decoding.open_image(file) if file else decoding.own_copy(item.given.source)
            pixels = image.width * image.height
            image = decoding.upright_rgb(image, low_detail=item.given.low_detail)
            digest = self._hash(image.size, image.tobytes())
            key = item.key or digest
            if (cached := cache.get(key)) is None:
                processed = self._loader.processor.process(image, digest)
                cache.watch(processed)
                cache.add(key, cached := CachedImage(processed, item.file_bytes, pixels))
            item.cached = cached

    def _hash(self, form: object, data: bytes) -> bytes:
        digest = hashlib.sha256(self._salt + repr(form).encode())
        digest.update(data)
        return digest.digest()

    @functools.cached_property
    def _salt(self) -> bytes:
        """With it in every key, a cache hit tells nothing of the images sent under another."""
        prompt = self.prompt
        if isinstance(prompt, ChatPrompt):
            prompt = {"cache_salt": prompt.cache_salt}
        salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
        return hashlib.sha256(repr(salt or "").encode()).digest()

    def _check_bytes(self, own: int, total: int = 0) -> None:
        if own > (most := self._args.max_image_bytes):
            raise InvalidRequestError(f"the image has more than {most} bytes (max_image_bytes)")
        if total > (most := self._args.max_request_image_bytes):
            raise InvalidRequestError(
                f"with this one, the prompt's images have more than {most} bytes "
                "(max_request_image_bytes)"
            )

    def _checked_pixels(self, width: int, height: int) -> int:
        if not 0 < width * height <= (most := self._args.max_image_pixels):
            raise InvalidRequestError(
                f"the image has {width} by {height} pixels, but must have from 1 to {most} "
                "(max_image_pixels)"
            )
        if max(width, height) > _MAX_SIDE:
            raise InvalidRequestError(
                f"the image has {width} by {height} pixels, but no side may exceed {_MAX_SIDE}"
            )
        return width * height


@contextmanager
def _naming(item: _Item) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{item.given.name}: {error}", item.given.name) from None
