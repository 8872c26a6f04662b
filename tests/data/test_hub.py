"""Tests of Hub datasets, with the real `datasets` package and a local mock of the Hub."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.launching import launch
from tests.support import chat

pytest.importorskip("datasets")

COMMIT = "1" * 40
FILES = {
    f"{split}.jsonl": "".join(json.dumps({"messages": chat(split, "Yes")}) + "\n" for _ in range(count)).encode()
    for split, count in (("train", 5), ("test", 2))
}
DRY_RUNS = """
import sys, datasets.config
from fp8cli.cli import app
datasets.config.USE_PARQUET_EXPORT = False  # It would contact another host than the Hub.
for data in ("owner/chats --eval-data owner/chats", "owner/chats:default:dev", "owner/absent"):
    app(["train", sys.argv[1], "--dry-run", "--data", *data.split()], standalone_mode=False)
"""


class DatasetHub(BaseHTTPRequestHandler):
    def answer(self):
        path = unquote(urlsplit(self.path).path)
        listing = [{"type": "file", "path": name, "size": len(body), "oid": COMMIT} for name, body in FILES.items()]
        if "/owner/chats" not in path:
            return 404, b"", "RepoNotFound"
        if "/resolve/" in path or ("/tree/" in path and not path.endswith(("main", COMMIT))):
            body = FILES.get(path.rpartition("/")[2])
            return (200, body, "") if body else (404, b"", "EntryNotFound")
        info = {"id": "owner/chats", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
        return 200, json.dumps(listing if "/tree/" in path or "/paths-info/" in path else info).encode(), ""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, body, error = self.answer()
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Error-Code": error, "X-Repo-Commit": COMMIT, "ETag": COMMIT}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET


@pytest.mark.slow
def test_a_dataset_gives_its_splits_and_one_that_is_missing_is_named(chat_folder, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), DatasetHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        hub = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        hub |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}  # These go to other hosts.
        result = launch(tmp_path, sys.executable, "-c", DRY_RUNS, chat_folder, variables=hub)
        server.shutdown()
    assert all(part in result.stdout for part in ("5 records", "2 records", "owner/chats (train), row 1"))
    assert "has no split 'dev', only train, test" in result.stderr
    assert "owner/absent is no file or folder, and could not be read from the Hub" in result.stderr
