import hashlib
import http.server
import threading
from pathlib import Path

import pytest

from tcgan.errors import UnavailableError
from tcgan.system.download import Remote, fetch

CONTENT = bytes(range(256)) * 2048
REMOTE = Remote("https://example.invalid/set.bin", f"sha256:{hashlib.sha256(CONTENT).hexdigest()}")


@pytest.fixture
def server(monkeypatch):
    """A server on loopback that meets each request with the next of its `faults`, and lists where each began."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fault = server.faults.pop(0) if server.faults else None
            start = 0 if fault == "ignores ranges" else int(self.headers["Range"][6:-1])
            server.starts.append(start)
            status = fault if isinstance(fault, int) else 416 if start >= len(CONTENT) else 206 if start else 200
            body = CONTENT[start:] if status < 300 else b""
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[: 2**17] if fault == "cut" else body)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.starts = []
        server.faults = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("TCGAN_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("faults", "starts"),
    [(["cut", "cut"], [0, 2**17, 2**18]), ([503], [0, 0]), (["cut", "ignores ranges"], [0, 0])],
)
def test_a_download_goes_on_through_faults(server, faults, starts):
    server.faults = faults
    assert fetch(REMOTE, Path("files")).read_bytes() == CONTENT
    assert server.starts == starts


def test_the_next_command_resumes_a_download_that_failed(server):
    server.faults = ["cut", 404]
    with pytest.raises(UnavailableError, match="404"):
        fetch(REMOTE, Path("files"))
    assert not Path("files/set.bin").exists()
    assert fetch(REMOTE, Path("files")).read_bytes() == CONTENT
    assert server.starts == [0, 2**17, 2**17]


def test_a_part_of_another_file_is_not_kept(server):
    Path(".set.bin.part").write_bytes(b"other")
    with pytest.raises(UnavailableError, match="checksum"):
        fetch(REMOTE, Path())
    Path(".set.bin.part").write_bytes(CONTENT * 2)
    assert fetch(REMOTE, Path()).read_bytes() == CONTENT


def test_a_mirror_may_be_a_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "my mirror").mkdir()
    monkeypatch.setenv("TCGAN_MIRROR", folder.as_uri())
    with pytest.raises(UnavailableError):
        fetch(REMOTE, Path("files"))
    (folder / "set.bin").write_bytes(CONTENT)
    assert fetch(REMOTE, Path("files")).read_bytes() == CONTENT
