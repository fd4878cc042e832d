"""Builds the IAM policy for parts of buckets. The Pulumi program uses it, and needs no botocore."""

import json
from collections.abc import Sequence
from typing import Any


def s3_policy(read: Sequence[str], write: Sequence[str]) -> str:
    """Returns a policy that reaches what lies under these URLs, and nothing beside them."""
    writing = ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
    statements: list[dict[str, Any]] = []
    for url in dict.fromkeys([*read, *write]):
        bucket, _, prefix = url.removeprefix("s3://").rstrip("/").partition("/")
        keys = [prefix, f"{prefix}/*"] if prefix else ["*"]
        statements += [
            {
                "Effect": "Allow",
                "Action": ["s3:GetObject", *(writing if url in write else [])],
                "Resource": [f"arn:aws:s3:::{bucket}/{key}" for key in keys],
            },
            {
                "Effect": "Allow",
                "Action": "s3:ListBucket",
                "Resource": f"arn:aws:s3:::{bucket}",
                **({"Condition": {"StringLike": {"s3:prefix": keys}}} if prefix else {}),
            },
            {  # for a bucket with a key of its own, which is not known here
                "Effect": "Allow",
                "Action": ["kms:Decrypt", *(["kms:GenerateDataKey"] if url in write else [])],
                "Resource": "*",
                "Condition": {
                    "StringLike": {
                        "kms:ViaService": "s3.*.amazonaws.com",
                        "kms:EncryptionContext:aws:s3:arn": [
                            f"arn:aws:s3:::{bucket}",
                            f"arn:aws:s3:::{bucket}/*",
                        ],
                    }
                },
            },
        ]
    return json.dumps({"Version": "2012-10-17", "Statement": statements})
