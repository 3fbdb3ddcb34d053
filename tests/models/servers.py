"""Loopback servers with the parts of the Hub's and W&B's protocols that their real clients use."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

HUB_TOKEN = "hf_test"


class LoopbackServer(ThreadingHTTPServer):
    """Serves `build_response(method, path, headers, body)`, a (status, content, headers)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        self.is_available = True
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlsplit(self.path).path
        self.server.requests.append((self.command, path, body))
        if not self.server.is_available:
            return  # This closes the connection without a response.
        status, content, headers = self.server.build_response(
            self.command, path, self.headers, body
        )
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def log_message(self, *_):
        pass


@dataclass
class Repository:
    private: bool
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)

    @property
    def files(self):
        return self.commits[self.branches["main"]]

    def add_commit(self, files, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = self.commits.get(self.branches.get(branch), {}) | files
        self.branches[branch] = commit
        return commit


class HubServer(LoopbackServer):
    def __init__(self):
        self.repositories, self._lfs_objects = {}, {}
        super().__init__()

    def create_repository(self, name, files, private=False):
        self.repositories[name] = repository = Repository(private)
        repository.add_commit(files)
        return repository

    def build_response(self, method, path, headers, body):
        if path.startswith("/lfs/"):
            self._lfs_objects[path.removeprefix("/lfs/")] = body
            return 200, {}, {}
        is_authorized = headers["Authorization"] == f"Bearer {HUB_TOKEN}"
        if method == "POST" and not is_authorized:
            return 401, {"error": "Invalid username or password."}, {}
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if path == "/api/repos/create":
            return self._handle_creation(json.loads(body))
        name, action = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/.]+)(.*)", path).groups()
        repository = self.repositories.get(name)
        if not repository or (repository.private and not is_authorized):
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        if action.startswith("/resolve/"):
            return self._send_file(repository, *map(unquote, action.split("/", 3)[2:]))
        if action:
            return 200, self._upload(repository, action, body), {}
        siblings = [{"rfilename": file} for file in repository.files]
        info = {"id": name, "private": repository.private, "sha": repository.branches["main"]}
        return 200, info | {"siblings": siblings}, {}

    def _handle_creation(self, request):
        name = f"{request['organization']}/{request['name']}"
        if name in self.repositories:
            return 409, {"error": "You already created this model repo"}, {}
        is_private = request.get("private") or request.get("visibility") == "private"
        self.create_repository(name, {".gitattributes": b""}, is_private)
        return 200, {"url": f"{self.url}/{name}"}, {}

    def _send_file(self, repository, revision, file):
        commit = repository.branches.get(revision, revision)
        if commit not in repository.commits:
            return 404, {}, {"X-Error-Code": "RevisionNotFound"}
        if (content := repository.commits[commit].get(file)) is None:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        return 200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}

    def _upload(self, repository, action, body):
        if action == "/preupload/main":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".ckpt") else "regular" for path in paths}
            return {
                "files": [
                    {"path": path, "uploadMode": mode, "shouldIgnore": False}
                    for path, mode in modes.items()
                ]
            }
        if action == ".git/info/lfs/objects/batch":
            objects = json.loads(body)["objects"]
            for entry in objects:
                entry["actions"] = {"upload": {"href": f"{self.url}/lfs/{entry['oid']}"}}
            return {"objects": objects}
        assert action == "/commit/main"
        _, *entries = (json.loads(line)["value"] for line in body.splitlines())
        files = {
            entry["path"]: self._lfs_objects.get(entry.get("oid"))
            or base64.b64decode(entry["content"])
            for entry in entries
        }
        commit = repository.add_commit(files)
        return {"commitUrl": f"{self.url}/owner/name/commit/{commit}", "commitOid": commit}


class WandbServer(LoopbackServer):
    """Holds the versions of the artifact `lab/edges/model`."""

    def __init__(self):
        self.versions, self.aliases, self._contents = [], {}, {}
        super().__init__()

    def add_version(self, files, *aliases):
        index = len(self.versions)
        self.aliases |= dict.fromkeys((f"v{index}", "latest", *aliases), index)
        self.versions.append(files)
        self._contents |= {hashlib.md5(data).hexdigest(): data for data in files.values()}

    def build_response(self, method, path, headers, body):
        if path == "/graphql":
            request = json.loads(body)
            return (
                200,
                {"data": self._resolve_query(request["query"], request.get("variables"))},
                {},
            )
        if path.startswith("/manifests/"):
            return 200, self._build_manifest(self.versions[int(path.rpartition("/")[2])]), {}
        content = self._contents.get(path.removeprefix("/artifacts/lab/"))
        return 200 if content else 404, content or b"", {}

    def _resolve_query(self, query, variables):
        if "artifactCollectionMembership(" in query:
            name, _, alias = variables["name"].partition(":")
            index = self.aliases.get(alias) if name == "model" else None
            membership = None if index is None else self._build_membership(index)
            return {"project": {"artifactCollectionMembership": membership}}
        if "currentManifest" in query:
            url = f"{self.url}/manifests/{variables['id'].rpartition('-')[2]}"
            return {"artifact": {"currentManifest": {"file": {"directUrl": url}}}}
        if "serverInfo" in query:
            return {"serverInfo": {"features": []}}
        return {"viewer": {"id": "1", "entity": "lab", "username": "ada"}}

    def _build_membership(self, index):
        project = {"id": "1", "internalId": "1", "name": "edges", "entity": {"name": "lab"}}
        collection = {"__typename": "ArtifactSequence", "name": "model", "project": project}
        version = {"id": f"{self.server_port}-{index}", "versionIndex": index}
        version |= {"createdAt": "2025-01-01T00:00:00", "aliases": []}
        unset_fields = "description", "metadata", "historyStep", "commitHash", "updatedAt"
        artifact = version | dict.fromkeys(unset_fields)
        artifact |= {"__typename": "Artifact", "artifactSequence": collection, "tags": []}
        artifact |= {"artifactType": {"name": "model"}, "state": "COMMITTED", "size": 1}
        artifact |= {"digest": f"digest-{index}", "fileCount": len(self.versions[index])}
        artifact |= {"ttlDurationSeconds": -2, "ttlIsInherited": False}
        return version | {
            "__typename": "ArtifactCollectionMembership",
            "artifactCollection": collection | {"id": "1"},
            "artifact": artifact,
        }

    def _build_manifest(self, files):
        contents = {
            name: {"digest": base64.b64encode(hashlib.md5(data).digest()).decode()}
            | {"size": len(data)}
            for name, data in files.items()
        }
        policy = {"storagePolicy": "wandb-storage-policy-v1", "storagePolicyConfig": {}}
        return {"version": 1, "contents": contents} | policy
