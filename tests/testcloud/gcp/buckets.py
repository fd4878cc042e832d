"""Buckets and their access policies, which hold for the objects that nodes ask for."""

# ruff: noqa: N802  (Google chooses the method names)

import itertools
from datetime import UTC, datetime

from tests.testcloud.gcp import needs
from tests.testcloud.gcp.protocol import PROJECT, Refused, Request, not_found, page
from tests.testcloud.gcs import GcsObjects, Refusal


class Buckets:
    def __init__(self, project, access, lock):
        self._project, self._access, self._lock = project, access, lock
        self.objects = GcsObjects()
        self.objects.authorize = self._authorize
        self._buckets, self._policies = {}, {}
        self._etags = map("etag{:04d}".format, itertools.count())

    def names(self):
        return sorted(self.objects.buckets)

    def describe(self, name):
        return self._buckets[name] | {"policy": self._policy(name)}

    def add(self, name):
        self.storage_buckets_insert(Request("storage.buckets.insert", "b", {}, {"name": name}))
        owners = {"role": "roles/storage.legacyBucketOwner", "members": [f"projectOwner:{PROJECT}"]}
        self._policies[name] = {"etag": "CAE=", "version": 1, "bindings": [owners]}

    def remove(self, name):
        del self._buckets[name], self.objects.buckets[name]
        self._policies.pop(name, None)

    def storage_buckets_insert(self, request):
        name, now = request.body["name"], datetime.now(UTC).isoformat()
        if name in self._buckets:
            message = "Your previous request to create the named bucket succeeded and you already"
            raise Refused(409, "conflict", f"{message} own it.")
        made = {"id": name, "projectNumber": "1234", "timeCreated": now, "updated": now}
        self._buckets[name] = {"storageClass": "STANDARD", **request.body, **made}
        self.objects.create_bucket(name)
        return self._buckets[name]

    def storage_buckets_get(self, request):
        if (name := request.path.split("/")[1]) not in self._buckets:
            raise not_found(request.path)
        return self._buckets[name]

    def storage_buckets_patch(self, request):
        self.storage_buckets_get(request).update(request.body)
        return self.storage_buckets_get(request)

    def storage_buckets_list(self, request):
        prefix = request.query.get("prefix", "")
        found = [bucket for name, bucket in self._buckets.items() if name.startswith(prefix)]
        return {"kind": "storage#buckets", **page(request, "items", found)}

    def storage_buckets_getIamPolicy(self, request):
        """A bucket that was not made here is taken to be the user's, and to exist."""
        name = request.path.split("/")[1]
        if name in self._buckets:
            return self._policy(name)
        return self._project.resources.get(request.path, {"etag": "CAE=", "version": 1})

    def storage_buckets_setIamPolicy(self, request):
        """The policy of a user's bucket counts as a leftover while it grants anything."""
        name, policy = request.path.split("/")[1], request.body
        bindings = policy.get("bindings", [])
        self._access.accept(name, policy)
        if name not in self._buckets:
            self._project.resources.pop(request.path, None)
            if any(m.startswith("serviceAccount:") for b in bindings for m in b["members"]):
                self._project.add(request.path, policy)
            return policy
        if policy.get("etag") != self._policy(name)["etag"]:
            raise Refused(
                412, "conditionNotMet", "A pre-condition that you specified did not hold."
            )
        self._policies[name] = policy | {"etag": next(self._etags)}
        return self._policies[name]

    def _authorize(self, token, method, bucket, name):
        """A listing is checked on the bucket itself."""
        resource = f"projects/_/buckets/{bucket}" + ("" if method == "LIST" else f"/objects/{name}")
        with self._lock:
            policy = self._project.resources.get(f"b/{bucket}/iam") or self._policy(bucket)
            asked = needs.of_object(method, name in self.objects.buckets.get(bucket, {}))
            lacking = self._access.first_lacking(token, asked, resource, (bucket, policy))
        if lacking:
            raise Refusal(403, "AccessDenied", f"{token} does not have {lacking} access to {name}")

    def _policy(self, name):
        policy = self._policies.get(name, {"etag": "CAE=", "version": 1})
        return self._project.with_deleted_accounts_marked(policy)
