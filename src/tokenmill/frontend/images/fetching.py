"""Downloads from the allowed hosts. It waits on an event loop, so a slow host holds no thread."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing

import httpx2

from tokenmill.errors import InvalidRequestError
from tokenmill.version import __version__

_MAX_REDIRECTS = 5
_MAX_REQUESTS = 32
_HEADERS = {
    "User-Agent": f"tokenmill/{__version__}",
    "Accept-Encoding": "identity",  # A compressed body could unpack to any size.
}


class Fetcher:
    """For use from any asyncio loop."""

    def __init__(self, domains: Collection[str]) -> None:
        self._domains = domains
        self._tls = httpx2.create_ssl_context()  # Reading the certificates would block a loop.
        self._turns = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()

    def turn(self) -> asyncio.Semaphore:
        """A request holds it for as long as it holds downloads, which bounds their memory."""
        return self._turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_MAX_REQUESTS))

    def client(self) -> httpx2.AsyncClient:
        """For one request, so that no cookie reaches another. The caller sets the deadline."""
        return httpx2.AsyncClient(verify=self._tls, headers=_HEADERS, timeout=None)

    async def chunks(self, client: httpx2.AsyncClient, url: str) -> AsyncGenerator[bytes, None]:
        """Each address is checked before anything is sent to it, as the client has parsed it."""
        try:
            request = client.build_request("GET", url)
            for hop in range(1 + _MAX_REDIRECTS):
                self._check(request.url, "redirects to" if hop else "names")
                async with aclosing(await client.send(request, stream=True)) as response:
                    if response.next_request is not None:
                        request = response.next_request
                        continue
                    if response.status_code != 200:
                        raise InvalidRequestError(f"{url!r:.200} answered {response.status_code}")
                    async for chunk in response.aiter_raw():
                        yield chunk
                    return
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            cause = str(error) or type(error).__name__
            raise InvalidRequestError(f"cannot fetch {url!r:.200}: {cause:.200}") from None
        raise InvalidRequestError(f"{url!r:.200} redirects more than {_MAX_REDIRECTS} times")

    def _check(self, url: httpx2.URL, verb: str) -> None:
        port = {"http": 80, "https": 443}.get(url.scheme)
        if port is None or not 0 < (port := port if url.port is None else url.port) < 2**16:
            raise InvalidRequestError(f"the URL {verb} {str(url)!r:.200}, which is no web address")
        host = url.raw_host.decode().lower()
        host = f"[{host}]" if ":" in host else host
        if not any(name in self._domains for name in ("*", host, f"{host}:{port}")):
            raise InvalidRequestError(
                f"the URL {verb} {host:.200}:{port}, which is not among allowed_media_domains"
            )
