"""A proxy on loopback that makes a test's own object store slow, strict or broken."""

import collections
import contextlib
import http.client
import http.server
import threading
import time


class StoreProxy(http.server.ThreadingHTTPServer):
    """Passes requests on unchanged, so that their signatures hold."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream.removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: An object that is written again sooner than this gets a 429, as on Google's store.
        self.update_interval_s = 0.0
        #: The rate of each link, each way; 0 for no limit. `link_of` names the link of a path.
        self.bytes_per_s, self.link_of = 0, lambda path: ""
        #: Called with each request's method and path. It may block.
        self.on_request = lambda method, path: None
        self.updates, self.refused = collections.Counter(), 0
        self._updated_at, self._free_at = {}, {}
        self._failure, self._failures_left = 0, 0
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Tests kill clients in the middle of requests."""

    def fail(self, status, count):
        """Answer the next `count` requests with an error."""
        self._failure, self._failures_left = status, count

    def refusal(self, method, path):
        with self._lock:
            if self._failures_left:
                self._failures_left -= 1
                return self._failure
            if method == "PUT":
                now = time.monotonic()
                if (
                    path in self._updated_at
                    and now - self._updated_at[path] < self.update_interval_s
                ):
                    self.refused += 1
                    return 429
                self._updated_at[path] = now
                self.updates[path] += 1
        return 0

    def carry(self, way, nbytes):
        """Take as long as the link would."""
        if self.bytes_per_s:
            with self._lock:
                start = max(self._free_at.get(way, 0), time.monotonic())
                done = self._free_at[way] = start + nbytes / self.bytes_per_s
            time.sleep(max(done - time.monotonic(), 0))


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.on_request(self.command, self.path)
        proxy.carry(("up", proxy.link_of(self.path)), len(body))
        if status := proxy.refusal(self.command, self.path):
            headers, content = [("Content-Length", "0")], b""
        else:
            with contextlib.closing(http.client.HTTPConnection(proxy.upstream)) as upstream:
                upstream.request(self.command, self.path, body or None, dict(self.headers))
                answer = upstream.getresponse()
                status, content = answer.status, answer.read()
            headers = [(k, v) for k, v in answer.getheaders() if k != "Transfer-Encoding"]
            if answer.getheader("Content-Length") is None:
                headers.append(("Content-Length", str(len(content))))
        proxy.carry(("down", proxy.link_of(self.path)), len(content))
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass
