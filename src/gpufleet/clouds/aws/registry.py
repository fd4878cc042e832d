"""Lets a role pull the images of one ECR repository."""

import hashlib
import json

from gpufleet.clouds.aws.api import Api
from gpufleet.clouds.aws.permissions import Statement, policy


def grant(role: str, repository: str) -> None:
    """Lets a role pull a repository's images.

    Each repository has its own policy, so that two jobs on one stack keep each other's.
    """
    statements = [
        Statement("LogIn", ("ecr:GetAuthorizationToken",)),  # it takes no resource
        Statement("Pull", ("ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"), (repository,)),
    ]
    Api("iam").call(
        "put_role_policy",
        RoleName=role,
        PolicyName=f"gpufleet-image-{hashlib.sha256(repository.encode()).hexdigest()[:12]}",
        PolicyDocument=json.dumps(policy(statements)),
    )
