"""Holds each request to its caller's roles: the manual's for a user, and its account's for a node.

A node's token is the address of its service account.
"""

# ruff: noqa: N802  (Google chooses the method names)

import itertools
import re

from tests.testcloud.gcp import conditions, needs
from tests.testcloud.gcp.protocol import Refused, invalid
from tests.testcloud.permissions import (
    ADMINISTRATOR,
    LAG_SECONDS,
    READER,
    USER,
    Lag,
    blocks,
    page,
)

OWNERS = {"role": "roles/owner", "members": ["user:owner@example.com"]}
_PERMISSION = re.compile(r"\b[a-z]+\.[a-zA-Z]+\.[a-zA-Z]+\b")
# Of each role, what the test cloud has a use for.
_PREDEFINED = {
    "roles/artifactregistry.reader": ("artifactregistry.repositories", "downloadArtifacts"),
    "roles/compute.instanceAdmin.v1": ("compute.instances", "delete get start stop"),
    "roles/storage.objectUser": ("storage.objects", "create delete get list"),
    "roles/storage.objectViewer": ("storage.objects", "get list"),
}


class Access:
    def __init__(self, project):
        self._project, self._roles = project, {}
        self._of_machines = {}
        self._etags = map("etag{:04d}".format, itertools.count())
        self._policy = {"version": 1, "etag": next(self._etags), "bindings": [OWNERS]}
        self._unheeded_questions = 0
        self.lag, self.denials = Lag(), []
        self.reset()

    def reset(self):
        roles = (
            text
            for text in blocks("reference/gcp-permissions.md", "yaml")
            if "includedPermissions" in text
        )
        user, reader = (set(_PERMISSION.findall(text)) for text in roles)
        self._of_people = {USER: user, READER: reader}
        self.lag.set(LAG_SECONDS)

    def deny(self, permissions):
        self._of_people[USER] -= set(permissions)

    def allow_controllers(self):
        guide = page("guides/cloud-controller.md")
        [listed] = re.findall(r"grant that role you need (.*?), as an", guide)
        self._of_people[USER] |= set(_PERMISSION.findall(listed))

    def lag_until_asked(self, questions):
        """A node's role stays out of force until it has asked this often what it may do."""
        self._unheeded_questions = questions

    def knows(self, token):
        return token in (ADMINISTRATOR, *self._of_people) or token.endswith(".gserviceaccount.com")

    def check(self, request):
        machine = re.match(r".*/instances/[^/]+", request.path)
        place = machine[0] if machine else ""
        asked = needs.of_request(request, self._project)
        own = place, self._of_machines.get(place, {})
        if lacking := self.first_lacking(request.token, asked, request.path, own):
            raise _refusal(request, lacking)

    def first_lacking(self, token, asked, resource, own_policy):
        """`own_policy` is the name and the policy of what holds the resource, such as a bucket."""
        held = self._held(token, asked, resource, own_policy)
        if lacking := next((name for name in asked if name not in held), None):
            self.denials.append((token, lacking, resource))
            print("denied:", token, lacking, resource, flush=True)
        return lacking

    def accept(self, place, policy):
        """Checks a new policy of some resource, and starts the wait of its new grants."""
        conditions.check(policy)
        for binding in policy.get("bindings", []):
            for member in binding["members"]:
                self.lag.note(*self._grant(place, binding, member))

    def _held(self, token, asked, resource, *policies):
        if token == ADMINISTRATOR:
            return set(asked)
        if token in self._of_people:
            return self._of_people[token]
        member = f"serviceAccount:{token}"
        of_project = [] if self._unheeded_questions else [("", self.policy())]
        return {
            permission
            for place, policy in [*of_project, *policies]
            for binding in policy.get("bindings", [])
            if member in binding["members"]
            and self.lag.is_over(*self._grant(place, binding, member))
            and conditions.hold(binding, resource)
            for permission in self._included(binding["role"])
        }

    def _grant(self, place, binding, member):
        """An account that is made again under its old name is another, and waits again."""
        accounts = self._project.under("projects/[^/]+/serviceAccounts").values()
        ids = [each["uniqueId"] for each in accounts if member.endswith(f":{each['email']}")]
        return place, binding["role"], binding.get("condition", {}).get("expression"), member, *ids

    def _included(self, role):
        if role in self._roles:
            return self._roles[role]["includedPermissions"]
        kind, verbs = _PREDEFINED[role]
        return [f"{kind}.{verb}" for verb in verbs.split()]

    def cloudresourcemanager_projects_testIamPermissions(self, request):
        held = self._held(request.token, asked := request.body["permissions"], request.path)
        if "@" in request.token:
            self._unheeded_questions = max(0, self._unheeded_questions - 1)
        return {"permissions": [name for name in asked if name in held]}

    def compute_instances_getIamPolicy(self, request):
        self._project.get(machine := request.path.rpartition("/")[0])
        return self._of_machines.get(machine, {"etag": "ACAB"})

    def compute_instances_setIamPolicy(self, request):
        policy = request.body["policy"]
        if policy.get("etag") != self.compute_instances_getIamPolicy(request)["etag"]:
            raise Refused(412, "conditionNotMet", "There were concurrent policy changes.")
        self.accept(machine := request.path.rpartition("/")[0], policy)
        self._of_machines[machine] = policy | {"etag": next(self._etags)}
        return self.compute_instances_getIamPolicy(request)

    def policy(self):
        return self._project.with_deleted_accounts_marked(self._policy)

    def iam_projects_roles_create(self, request):
        if not re.fullmatch(r"[\w.]{3,64}", name := request.body["roleId"]):
            raise invalid(f"The role id {name} is invalid.")
        if (path := f"{request.path}/{name}") in self._roles:
            raise Refused(409, "alreadyExists", f"A role named {name} already exists.")
        self._roles[path] = request.body["role"] | {"name": path}
        return self._roles[path]

    def cloudresourcemanager_projects_getIamPolicy(self, request):
        return self.policy()

    def cloudresourcemanager_projects_setIamPolicy(self, request):
        policy = request.body["policy"]
        if policy.get("etag") != self._policy["etag"]:
            raise Refused(409, "aborted", "There were concurrent policy changes.")
        for role in (binding["role"] for binding in policy["bindings"]):
            if not role.startswith("roles/") and role not in self._roles:
                raise invalid(f"Role ({role}) does not exist in the resource's hierarchy.")
        self.accept("", policy)
        self._policy = policy | {"etag": next(self._etags)}
        return self._policy


def _refusal(request, permission):
    if permission == needs.ACT_AS:
        return invalid(
            "The user does not have access to service account. Ask a project owner to grant you "
            "the iam.serviceAccountUser role on the service account"
        )
    message = {
        "compute": f"Required '{permission}' permission for '{request.path}'",
        "storage": f"{request.token} does not have {permission} access to the resource.",
    }.get(request.action.partition(".")[0], f"Permission '{permission}' denied on the resource.")
    return Refused(403, "forbidden", message)
