"""A stand-in for the Hub's routes that an upload uses. The tokens `write`, `read` and `scoped` are valid."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class Routes(BaseHTTPRequestHandler):
    def answer(self, body):
        repos, token = self.server.repos, self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.path == "/api/validate-yaml":
            return 200, {}
        if token not in ("write", "read", "scoped"):
            return 401, {"error": "Invalid credentials"}
        if self.path == "/api/whoami-v2":
            return 200, {"name": "me", "auth": {"accessToken": {"role": {"scoped": "fineGrained"}.get(token, token)}}}
        if token != "write" and (body or self.path.endswith("/write")):
            return 403, {"error": "Forbidden"}
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name, is_private = "{organization}/{name}".format(**asked), asked.get("visibility") == "private"
            new = SimpleNamespace(private=asked.get("private", is_private), files={}, commits=0)
            return 200 if repos.setdefault(name, new) is new else 409, {"url": f"{self.server.address}/{name}"}
        owner, name, *route = self.path.partition("?")[0].removeprefix("/api/models/").split("/")
        if not (repo := repos.get(f"{owner}/{name}")):
            return 404, {"error": "Not found"}
        if route[:1] == ["preupload"]:
            files = json.loads(body)["files"]
            return 200, {"files": [{"path": x["path"], "uploadMode": "regular", "shouldIgnore": False} for x in files]}
        if route[:1] == ["commit"]:
            return self.commit(repo, body, f"{self.server.address}/{owner}/{name}/commit/{'1' * 40}")
        siblings = [{"rfilename": name} for name in repo.files]
        return 200, {"id": f"{owner}/{name}", "private": repo.private, "siblings": siblings}

    def commit(self, repo, body, address):
        if self.server.refuses_commits:
            return 400, {"error": "Out of storage"}
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repo.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repo.files[line["value"]["path"]]
        repo.commits += 1
        return 200, {"commitUrl": address, "commitOid": "1" * 40}

    def do_GET(self):
        status, content = self.answer(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Routes) as server:
        server.address, server.repos, server.refuses_commits = f"http://127.0.0.1:{server.server_port}", {}, False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
