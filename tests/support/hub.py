"""The two requests of the Hub's protocol that a download uses, served from folders on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.command import files_under


@contextlib.contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Hub:
    def __init__(self):
        self.revisions, self.token, self.downloads, self.requests = {}, None, [], 0
        self.gated = False

    def add(self, repository, folder, revision="main"):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.revisions[repository, revision] = self.revisions[repository, commit] = (commit, folder)

    def handler(hub):
        class Handler(BaseHTTPRequestHandler):
            def log_message(self, *args):
                pass

            def do_GET(self):
                hub.requests += 1
                info = re.match(r"/api/models/([^/]+/[^/]+)/revision/([^/?]+)", self.path)
                match = info or re.match(r"/([^/]+/[^/]+)/resolve/([^/]+)/([^?]+)", self.path)
                known = match and any(repository == match[1] for repository, _ in hub.revisions)
                if not known or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
                    return self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
                if match.group(1, 2) not in hub.revisions:
                    return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
                commit, folder = hub.revisions[match.group(1, 2)]
                if info:
                    siblings = [{"rfilename": name} for name in files_under(folder)]
                    return self.reply(
                        200, json.dumps({"id": match[1], "sha": commit, "siblings": siblings}).encode(), {}
                    )
                if hub.gated:
                    return self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
                body = (folder / match[3]).read_bytes()
                hub.downloads += [match[3]] * (self.command == "GET")
                return self.reply(200, body, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'})

            do_HEAD = do_GET

            def reply(self, status, body, headers):
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(body)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body * (self.command == "GET"))

        return Handler
