"""uvicorn's HTTP connection, with bounds on headers and on slow senders, and upgrades declined."""

import asyncio

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from tokenmill.server.http.errors import ApiError, error_response

MAX_HEAD_BYTES = 2**16
"""The limit on a request line and its headers, which the parser would buffer without bound."""
MIN_BYTES_PER_SECOND = 1024
"""A request times out once it has fallen `read_timeout` seconds behind this pace."""


class HttpConnection(HttpToolsProtocol):
    _gathered = 0
    """The bytes since the parser last handed anything on."""
    _plain_head = b""
    """The head of a request that has just offered an upgrade, without the offer."""
    _is_receiving = False
    """Whether a request has begun, and not ended."""
    _deadline: float | None = None
    """For the client's next bytes. None from a request's end on, when it is the server's turn and
    then that of uvicorn's timer for idle connections."""

    def __init__(self, config: Config, server_state: ServerState, read_timeout: float) -> None:
        super().__init__(config, server_state, app_state={})
        self.closed = asyncio.Event()
        self._read_timeout = read_timeout
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        super().connection_made(transport)
        self._wait_for_client(self._read_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer is not None:
            self._timer.cancel()
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        super().data_received(b"")  # Stops the timer of an idle connection.
        left = self._read_timeout if self._deadline is None else self._deadline - self.loop.time()
        self._wait_for_client(min(left + len(data) / MIN_BYTES_PER_SECOND, self._read_timeout))
        while data and not self.transport.is_closing():
            room = MAX_HEAD_BYTES - self._gathered
            if not room:
                self._refuse(431, f"The URL and headers have more than {MAX_HEAD_BYTES} bytes")
                return
            self._gathered += min(room, len(data))
            try:
                self.parser.feed_data(data[:room])
                data = data[room:]
            except HttpParserError:
                self._refuse(400, "The request is not valid HTTP/1.1")
            except HttpParserUpgrade as upgrade:
                # Java's client offers HTTP/2 by default. The parser then skips the body.
                if not self._plain_head:
                    self._refuse(405, "CONNECT is not supported")
                data, self._plain_head = self._plain_head + data[upgrade.args[0] :], b""
                self.parser = HttpRequestParser(self)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_receiving = True
        self._wait_for_client(self._read_timeout)

    def on_headers_complete(self) -> None:
        self._gathered = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()
        elif (method := self.parser.get_method()) != b"CONNECT":
            lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
            lines += [b"%s:%s" % header for header in self.headers if header[0] != b"upgrade"]
            self._plain_head = b"\r\n".join([*lines, b"", b""])

    def on_body(self, body: bytes) -> None:
        self._gathered = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._gathered = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()
            self._is_receiving, self._deadline = False, None
            if self.cycle.response_complete:  # It was refused early, so uvicorn starts no timer.
                self._wait_for_client(self.timeout_keep_alive)

    def _wait_for_client(self, seconds: float) -> None:
        self._deadline = self.loop.time() + seconds
        if self._timer is None:  # Else it looks at the new deadline when it fires.
            self._timer = self.loop.call_later(min(seconds, self._read_timeout), self._check_pace)

    def _check_pace(self) -> None:
        self._timer, cycle = None, self.cycle
        if self._deadline is None or self.transport.is_closing():
            return
        if self.pipeline or (cycle and not cycle.more_body and not cycle.response_complete):
            self._wait_for_client(self._read_timeout)  # An earlier request is being answered.
        elif (left := self._deadline - self.loop.time()) > 0:
            self._wait_for_client(left)
        elif self._is_receiving and not (cycle and cycle.more_body and cycle.response_started):
            self._refuse(408, "The request came too slowly (--read-timeout)")
        else:
            self.transport.close()

    def _refuse(self, status: int, message: str) -> None:
        self.logger.warning("%s: %s", self.client[0] if self.client else "-", message)
        cycle = self.cycle
        if not (cycle and cycle.response_started and not cycle.response_complete):
            reply = error_response(ApiError(status, message, headers={"Connection": "close"}), "")
            headers = b"".join(b"%s: %s\r\n" % header for header in reply.raw_headers)
            self.transport.write(STATUS_LINE[status] + headers + b"\r\n" + reply.body)
        self.transport.close()
