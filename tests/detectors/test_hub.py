"""Downloads into an empty cache, from a local mirror."""

import hashlib
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import timm
from safetensors.torch import save

HUB_MODEL_SCRIPT = """
from edgekit.detectors.hub import HubModel
class Weights(HubModel):
    def read(self, directory, device): ...
Weights("team/model", "a" * 40).fetch()
"""
BACKBONE_SCRIPT = """
from edgekit.detectors.backbone import Backbone
Backbone("test_resnet").load_pretrained()
"""
PRINT_TIMEOUTS = """
from huggingface_hub import constants
print(constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
"""


@pytest.fixture
def mirror():
    """The URL of a local server, and the weights that it returns for every path."""
    weights = save(timm.create_model("test_resnet").state_dict())

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(weights).hexdigest())
            self.send_header("Content-Length", str(len(weights)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(weights)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", weights
        server.shutdown()


@pytest.mark.parametrize("script", [HUB_MODEL_SCRIPT, BACKBONE_SCRIPT], ids=["frozen", "backbone"])
def test_download_succeeds_with_huge_timeouts_and_restores_them(script, mirror, tmp_path):
    url, weights = mirror
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    env |= {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
    env |= {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000"}
    command = [sys.executable, "-c", script + PRINT_TIMEOUTS]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["1500000000"] * 2
    assert [path.read_bytes() for path in tmp_path.rglob("model.safetensors")] == [weights]
