"""What an AWS account needs once: a bucket, and the least role. The user's own is left alone."""

import json
import zlib
from typing import Any

from farside.backends.cloud.providers.base import WORKER, Step


def missing(cloud: Any, store: str) -> list[Step]:
    def step(title: str, action: str, **document: Any) -> None:
        sent = {k: json.dumps(v) if k.endswith("Document") else v for k, v in document.items()}
        done = "BucketAlreadyOwnedByYou|EntityAlreadyExists|LimitExceeded.*InstanceSessions"
        steps.append(Step(title, document, lambda: cloud.call(action, region, done, **sent)))

    def get(action: str, **parameters: str) -> Any:
        return cloud.call(action, region, "404|NoSuchEntity", **parameters)

    region, steps = cloud.regions[0], list[Step]()
    _, partition, _, _, account, *_ = get("sts:GetCallerIdentity")["Arn"].split(":")
    bucket, _, prefix = f"{store.partition('://')[2].rstrip('/')}/".partition("/")
    rights = {f"ssm:{region}:{account}:parameter/farside/*": ["ssm:GetParameter"]}
    if store.startswith("s3://"):
        if not get("s3:HeadBucket", Bucket=bucket, ExpectedBucketOwner=account):
            place = {"CreateBucketConfiguration": {"LocationConstraint": region}}
            new = {"Bucket": bucket, **({} if region == "us-east-1" else place)}
            step(f"Create the private bucket {bucket}", "s3:CreateBucket", **new)
        verbs = "GetObject", "PutObject", "DeleteObject", "AbortMultipartUpload"
        rights[f"s3:::{bucket}/{prefix}*"] = [f"s3:{verb}" for verb in verbs]
        rights[f"s3:::{bucket}"] = ["s3:ListBucket"]  # With less, a missing object is a 403.
    if cloud.profile != WORKER:
        return steps
    role, profile = {"RoleName": WORKER}, {"InstanceProfileName": WORKER}
    if not get("iam:GetRole", **role):
        trust = _policy({"Action": "sts:AssumeRole", "Principal": {"Service": "ec2.amazonaws.com"}})
        step("Create the role", "iam:CreateRole", **role, AssumeRolePolicyDocument=trust)
    allowed = ({"Action": v, "Resource": f"arn:{partition}:{k}"} for k, v in rights.items())
    named = {**role, "PolicyName": f"farside-{zlib.crc32(f'{region} {store}'.encode())}"}
    if get("iam:GetRolePolicy", **named).get("PolicyDocument") != (policy := _policy(*allowed)):
        step("Give it its rights", "iam:PutRolePolicy", **named, PolicyDocument=policy)
    if not (found := get("iam:GetInstanceProfile", **profile).get("InstanceProfile", {})):
        step("Create the instance profile", "iam:CreateInstanceProfile", **profile)
    if not found.get("Roles"):
        step("Put the role in the profile", "iam:AddRoleToInstanceProfile", **role, **profile)
    return steps


def _policy(*rights: dict[str, Any]) -> dict[str, Any]:
    return {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", **each} for each in rights]}
