"""Artifact Registry's repositories, as far as who may pull from them."""

# ruff: noqa: N802  (Google chooses the method names)

from tests.testcloud.gcp.protocol import Refused, not_found


class Repositories:
    def __init__(self, access):
        self._access, self.policies = access, {}

    def add(self, path):
        self.policies[path] = {"etag": "ACAB"}

    def may_pull(self, login, path):
        user, _, token = login.partition(":")
        asked, policy = ["artifactregistry.repositories.downloadArtifacts"], self.policies[path]
        return user == "oauth2accesstoken" and not self._access.first_lacking(
            token, asked, path, (path, policy)
        )

    def artifactregistry_projects_locations_repositories_getIamPolicy(self, request):
        if (path := request.path.rpartition(":")[0]) not in self.policies:
            raise not_found(path)
        return self.policies[path]

    def artifactregistry_projects_locations_repositories_setIamPolicy(self, request):
        old = self.artifactregistry_projects_locations_repositories_getIamPolicy(request)
        path, policy = request.path.rpartition(":")[0], request.body["policy"]
        if policy.get("etag") != old["etag"]:
            raise Refused(409, "aborted", "There were concurrent policy changes.")
        self._access.accept(path, policy)
        self.policies[path] = policy | {"etag": f"{old['etag']}AAAA"}
        return self.policies[path]
