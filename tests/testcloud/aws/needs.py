"""The permissions that AWS checks for a request, with those that it checks on the side."""

import re
from urllib.parse import unquote

from moto.core import DEFAULT_ACCOUNT_ID

from tests.testcloud.aws import account
from tests.testcloud.aws.policy_language import Need

_PREFIXES = {"efs": "elasticfilesystem", "service_quotas": "servicequotas", "s3control": "s3"}
_IAM = f"arn:aws:iam::{DEFAULT_ACCOUNT_ID}"
# EFS makes and reads a mount target's network interface in the caller's name.
_ALSO = {
    "CreateMountTarget": ["DescribeSubnets", "DescribeNetworkInterfaces", "CreateNetworkInterface"],
    "DeleteMountTarget": ["DeleteNetworkInterface"],
    "DescribeMountTargetSecurityGroups": ["DescribeNetworkInterfaceAttribute"],
}
_TAGGING = {
    "CreateFileSystem": "elasticfilesystem:TagResource",
    "CreateInstanceProfile": "iam:TagInstanceProfile",
    "CreateRole": "iam:TagRole",
}
# By the word in a bucket's query, what follows Get or Put in the permission.
_BUCKET_SETTINGS = {
    "accelerate": "AccelerateConfiguration",
    "acl": "BucketAcl",
    "cors": "BucketCORS",
    "encryption": "EncryptionConfiguration",
    "lifecycle": "LifecycleConfiguration",
    "location": "BucketLocation",
    "logging": "BucketLogging",
    "notification": "BucketNotification",
    "object-lock": "BucketObjectLockConfiguration",
    "ownershipControls": "BucketOwnershipControls",
    "policy": "BucketPolicy",
    "publicAccessBlock": "BucketPublicAccessBlock",
    "replication": "ReplicationConfiguration",
    "requestPayment": "BucketRequestPayment",
    "tagging": "BucketTagging",
    "versioning": "BucketVersioning",
    "website": "BucketWebsite",
}


def of_call(call):
    if call.action == "GetCallerIdentity":
        return []
    params, resource = call.params, _resource(call)
    needs = [Need(f"{_PREFIXES.get(call.service, call.service)}:{call.action}", resource)]
    needs += [Need(f"ec2:{action}") for action in _ALSO.get(call.action, [])]
    if params.get("TagSpecifications"):
        needs.append(Need("ec2:CreateTags"))
    if params.get("Tags") and call.action in _TAGGING:
        needs.append(Need(_TAGGING[call.action], resource))
    if call.action == "AddRoleToInstanceProfile":
        needs.append(_passing(params["RoleName"]))
    if profile := profile_of(call):
        needs += [_passing(role.name) for role in profile.roles]
    return needs


def profile_of(call):
    """Returns the instance profile that a launch names, if there is one such."""
    name = call.params.get("IamInstanceProfile", {}).get("Name")
    return account.iam().instance_profiles.get(name) if call.action == "RunInstances" else None


def of_bucket(method, bucket, query, body):
    arn = f"arn:aws:s3:::{bucket}"
    if not bucket:
        return [Need("s3:ListAllMyBuckets")]
    if setting := next((name for word, name in _BUCKET_SETTINGS.items() if word in query), None):
        return [Need(f"s3:{'Get' if method == 'GET' else 'Put'}{setting}", arn)]
    if method == "PUT":
        return [Need("s3:CreateBucket", arn), *[Need("s3:TagResource", arn)] * ("<Tag>" in body)]
    if method == "DELETE":
        return [Need("s3:DeleteBucket", arn)]
    if method == "POST":
        keys = re.findall("<Key>(.*?)</Key>", body)
        return [Need("s3:DeleteObject", f"{arn}/{key}") for key in keys]
    if "uploads" in query:
        return [Need("s3:ListBucketMultipartUploads", arn)]
    action = "s3:ListBucketVersions" if "versions" in query else "s3:ListBucket"
    return [Need(action, arn, {"s3:prefix": query["prefix"]} if "prefix" in query else {})]


def of_object(method, bucket, key, query, copy_source):
    verb = {"GET": "Get", "HEAD": "Get", "PUT": "Put", "POST": "Put", "DELETE": "Delete"}[method]
    action = f"{verb}Object" + "Tagging" * ("tagging" in query) + "Acl" * ("acl" in query)
    if "uploadId" in query and verb != "Put":
        action = "AbortMultipartUpload" if verb == "Delete" else "ListMultipartUploadParts"
    needs = [Need(f"s3:{action}", f"arn:aws:s3:::{bucket}/{key}")]
    if copy_source:
        needs.append(Need("s3:GetObject", f"arn:aws:s3:::{unquote(copy_source).lstrip('/')}"))
    if action == "GetObject" and account.lacks_object(bucket, key):
        # Only who may list a key is told that it is absent.
        needs.append(Need("s3:ListBucket", f"arn:aws:s3:::{bucket}", {"s3:prefix": key}))
    return needs


def _passing(role):
    return Need("iam:PassRole", f"{_IAM}:role/{role}", {"iam:PassedToService": "ec2.amazonaws.com"})


def _resource(call):
    """Returns "*" for EC2 and EFS, so a policy that names their resources allows nothing here."""
    params = call.params
    if call.service == "iam" and "InstanceProfileName" in params:
        return f"{_IAM}:instance-profile/{params['InstanceProfileName']}"
    if call.service == "iam" and "RoleName" in params:
        return f"{_IAM}:role/{params['RoleName']}"
    if call.service == "ssm" and "Name" in params:
        owner = "" if params["Name"].startswith("/aws/") else DEFAULT_ACCOUNT_ID
        return f"arn:aws:ssm:{call.region}:{owner}:parameter/{params['Name'].lstrip('/')}"
    if bucket := call.service == "s3control" and re.search(r"arn:[^/?]+", unquote(call.url)):
        return bucket[0]
    return "*"
