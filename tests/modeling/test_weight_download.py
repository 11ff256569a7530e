"""Failed downloads of a backbone's weights, from a mock hub on loopback."""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from d2q.errors import UserError
from d2q.modeling import TimmBackbone


class HubHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.server.request_count += 1
        self.send_response(self.server.status)
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": '"b"', "Content-Length": "1000"}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.body)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(time, "sleep", lambda _: None)  # the client's backoff
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (403, b"", "while online"),
        (503, b"", "while online"),
        (200, b"truncated", "while online"),
        (200, b"x" * 1000, "Delete the corrupt download"),
    ],
    ids=["forbidden", "unavailable", "connection dropped", "corrupt"],
)
def test_failed_download_raises_a_one_line_error(status, body, expected, hub):
    hub.status, hub.body, hub.request_count = status, body, 0
    with pytest.raises(UserError, match=expected) as raised:
        TimmBackbone("resnet18.a1_in1k")
    assert hub.request_count and "\n" not in str(raised.value)


def test_model_without_pretrained_weights_is_rejected():
    with pytest.raises(UserError, match="no pretrained weights for resnet200"):
        TimmBackbone("resnet200")
