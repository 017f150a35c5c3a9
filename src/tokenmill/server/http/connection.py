"""uvicorn's HTTP connection, with a bound on headers and with offers of an upgrade declined."""

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tokenmill.server.http.errors import ApiError, error_response

MAX_HEAD_BYTES = 2**16
"""The limit on a request line and its headers, which the parser would buffer without bound."""


class HttpConnection(HttpToolsProtocol):
    _gathered = 0
    """The bytes since the parser last handed anything on."""
    _plain_head = b""
    """The head of a request that has just offered an upgrade, without the offer."""

    def data_received(self, data: bytes) -> None:
        super().data_received(b"")  # Stops the timer of an idle connection.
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

    def _refuse(self, status: int, message: str) -> None:
        self.logger.warning("%s: %s", self.client[0] if self.client else "-", message)
        cycle = self.cycle
        if not (cycle and cycle.response_started and not cycle.response_complete):
            reply = error_response(ApiError(status, message, headers={"Connection": "close"}), "")
            headers = b"".join(b"%s: %s\r\n" % header for header in reply.raw_headers)
            self.transport.write(STATUS_LINE[status] + headers + b"\r\n" + reply.body)
        self.transport.close()
