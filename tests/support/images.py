"""Image files and content parts, and a host on loopback that serves them."""

import base64
import contextlib
import http.server
import io
import threading


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else file_of(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def part(image, **fields):
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def user(*content):
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return {"role": "user", "content": parts}


@contextlib.contextmanager
def image_host(files):
    """`files` has for each path its bytes, a URL to redirect to, or a function of the handler.

    Yields the server, which has its `host` and the paths that it was `asked` for.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            found = files.get(self.path)
            with contextlib.suppress(OSError):  # The client may leave.
                if callable(found):
                    return found(self)
                self.send_response({bytes: 200, str: 302}.get(type(found), 404))
                if isinstance(found, str):
                    self.send_header("Location", found)
                self.end_headers()
                self.wfile.write(found if isinstance(found, bytes) else b"")
            return None

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
