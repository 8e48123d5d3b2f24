"""Just enough of the Hugging Face Hub, on loopback, for the real client to push and pull."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import yaml


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.private, self.blobs = {}, set(), {}
        self.commits, self.downloads, self.commit_errors = 0, [], []
        self.tags = {}  # for each tag of any repo, the files at that commit
        self.role = "write"
        self.refusals = []  # (status, headers), for the next requests to the repo and account API
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlparse(self.path).path)
        for pattern, route in ROUTES.items():
            if match := re.fullmatch(pattern, path):
                if self.server.refusals and path.startswith("/api/"):
                    return self.reply({"error": "not now"}, *self.server.refusals.pop(0))
                if "repo" in match.groupdict() and match["repo"] not in self.server.repos:
                    return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
                return route(self, self.server, *match.groups())
        return self.reply({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def reply(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def whoami(self, hub):
        orgs = [{"name": "lab", "roleInOrg": "write"}, {"name": "library", "roleInOrg": "read"}]
        self.reply({"name": "user", "orgs": orgs, "auth": {"accessToken": {"role": hub.role}}})

    def validate(self, hub):
        """The real Hub checks the `dataset.type` of each result against this pattern."""
        card = yaml.safe_load(re.split(r"^---$", json.loads(self.body)["content"], flags=re.M)[1]) or {}
        types = [result["dataset"]["type"] for model in card.get("model-index", []) for result in model["results"]]
        if all(re.fullmatch(r"(?:[\w-]+/)?[\w.-]+", name, re.ASCII) for name in types):
            return self.reply({})
        return self.reply({"errors": [{"message": "dataset.type fails to match the required pattern"}]}, 400)

    def create(self, hub):
        request = json.loads(self.body)
        repo = f"{request['organization']}/{request['name']}"
        exists = repo in hub.repos
        if not exists and (request.get("visibility") == "private" or request.get("private")):
            hub.private.add(repo)
        hub.repos.setdefault(repo, {})
        self.reply({"url": f"{hub.url}/{repo}"}, 409 if exists else 200)

    def at_revision(self, hub, repo, revision):
        """The id and the files of a commit. A tag's id is its hash, and the id of main counts the commits."""
        for tag, files in hub.tags.items():
            if revision in (tag, commit := hashlib.sha1(tag.encode()).hexdigest()):
                return commit, files
        return f"{hub.commits:040}", hub.repos[repo]

    def tree(self, hub, repo, revision="main"):
        _, files = self.at_revision(hub, repo, revision)
        self.reply([{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()])

    def dataset(self, hub, repo, revision):
        if revision and "." in revision and revision not in hub.tags:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = self.at_revision(hub, repo, revision)
        return self.reply({"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})

    def preupload(self, hub, repo):
        names = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {name: "lfs" if name.endswith((".mp4", "_model", ".zip")) else "regular" for name in names}
        self.reply(
            {"files": [{"path": name, "uploadMode": mode, "shouldIgnore": False} for name, mode in modes.items()]}
        )

    def batch(self, hub, repo):
        objects = json.loads(self.body)["objects"]
        self.reply({"objects": [o | {"actions": {"upload": {"href": f"{hub.url}/blob/{o['oid']}"}}} for o in objects]})

    def blob(self, hub, oid):
        hub.blobs[oid] = self.body
        self.reply({})

    def commit(self, hub, repo):
        if hub.commit_errors:
            return self.reply({"error": "not now"}, hub.commit_errors.pop(0))
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "deletedFile":
                del hub.repos[repo][value["path"]]
            elif key != "header":
                hub.repos[repo][value["path"]] = (
                    base64.b64decode(value["content"]) if key == "file" else hub.blobs[value["oid"]]
                )
        hub.commits += 1
        return self.reply(
            {"commitUrl": f"{hub.url}/{repo}/commit/{hub.commits:040}", "commitOid": f"{hub.commits:040}"}
        )

    def resolve(self, hub, repo, revision, name):
        commit, files = self.at_revision(hub, repo, revision)
        data = files[name]
        hub.downloads.append(name)
        self.reply(data, headers={"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": commit})


REPO = r"(?P<repo>[^/]+/[^/]+)"
ROUTES = {
    "/api/whoami-v2": Handler.whoami,
    "/api/repos/create": Handler.create,
    "/api/validate-yaml": Handler.validate,
    f"/api/models/{REPO}": lambda handler, hub, repo: handler.reply({"id": repo, "private": repo in hub.private}),
    f"/api/models/{REPO}/tree/main": Handler.tree,
    rf"/api/datasets/{REPO}(?:/revision/([\w.]+))?": Handler.dataset,
    rf"/api/datasets/{REPO}/tree/(\w+)": Handler.tree,
    f"/api/models/{REPO}/preupload/main": Handler.preupload,
    f"/api/models/{REPO}/commit/main": Handler.commit,
    rf"/{REPO}\.git/info/lfs/objects/batch": Handler.batch,
    r"/blob/(\w+)": Handler.blob,
    rf"(?:/datasets)?/{REPO}/resolve/(\w+)/(.+)": Handler.resolve,
}
