"""The permissions that Google checks for a request, with those that its fields call for."""

import re

ACT_AS = "iam.serviceAccounts.actAs"
_FREE = re.compile(r"cloudbilling\.services\..*|.*\.testIamPermissions")
_CHANGES_A_NETWORK = re.compile(
    r"compute\.(firewalls\.(insert|patch|delete)|(subnetworks|routers)\.insert)"
)


def of_request(request, project):
    action = request.action
    if _FREE.fullmatch(action):
        return []
    needs = [_namesake(action)]
    if _CHANGES_A_NETWORK.fullmatch(action):
        needs.append("compute.networks.updatePolicy")
    if action == "compute.instances.insert":
        needs += _of_new_instance(request.body)
    if action == "compute.instances.setMetadata":
        machine = project.resources.get(request.path.rpartition("/")[0], {})
        needs += [ACT_AS] * bool(machine.get("serviceAccounts"))
    return needs


def of_object(method, exists):
    """To write over an object is also to delete it."""
    verbs = {"LIST": ["list"], "PUT": ["create", *["delete"] * exists], "DELETE": ["delete"]}
    return [f"storage.objects.{verb}" for verb in verbs.get(method, ["get"])]


def _namesake(action):
    plain = re.sub(r"\.projects(\.locations)?(?=\..*\.)", "", action.removeprefix("cloud"))
    return plain.replace(".insert", ".create").replace(".patch", ".update")


def _of_new_instance(instance):
    disks = [disk.get("initializeParams", {}) for disk in instance.get("disks", [])]
    nics = instance.get("networkInterfaces", [])
    called_for = {
        "compute.disks.create": any(disks),
        "compute.disks.setLabels": any(disk.get("labels") for disk in disks),
        "compute.images.useReadOnly": any(disk.get("sourceImage") for disk in disks),
        "compute.subnetworks.use": nics,
        "compute.subnetworks.useExternalIp": any(nic.get("accessConfigs") for nic in nics),
        "compute.instances.setLabels": instance.get("labels"),
        "compute.instances.setMetadata": instance.get("metadata", {}).get("items"),
        "compute.instances.setTags": instance.get("tags", {}).get("items"),
        "compute.instances.setServiceAccount": instance.get("serviceAccounts"),
        "compute.resourcePolicies.use": instance.get("resourcePolicies"),
        ACT_AS: instance.get("serviceAccounts"),
    }
    return [permission for permission, is_needed in called_for.items() if is_needed]
