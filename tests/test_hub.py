"""Downloads of pretrained weights from a local mock of the hub."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import safetensors.torch
import timm
from torch.testing import assert_close


@pytest.fixture
def hub():
    """The URL of a server that has one file under every path, and that file's tensors."""
    tensors = timm.create_model("test_resnet").state_dict()
    content = safetensors.torch.save(tensors)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", '"0"')
            self.send_header("X-Repo-Commit", "0" * 40)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", tensors
        server.shutdown()


def test_download_accepts_a_timeout_of_decades(hub, tmp_path):
    endpoint, expected = hub
    environment = {
        **os.environ,
        "HF_ENDPOINT": endpoint,
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    arguments = ["download", "--backbone", "test_resnet", "--out", tmp_path / "weights"]

    subprocess.run([sys.executable, "-m", "tailwise", *arguments], env=environment, check=True)

    (path,) = (tmp_path / "weights").glob("*.safetensors")
    assert_close(safetensors.torch.load_file(path)["conv1.0.weight"], expected["conv1.0.weight"])
