"""Starting and terminating EC2 instances. All of boto3 is here."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from expbench.config.errors import ConfigError
from expbench.config.schema import Cluster

TAG = "expbench"
_POLL = {"Delay": 5, "MaxAttempts": 120}


class Instance(NamedTuple):
    address: str  # as the driver reaches it
    private_address: str


class Rental:
    """Instances of one kind. Their tag is ours alone, so nobody else's can be taken for one."""

    def __init__(self, cluster: Cluster, say: Callable[[str], None]) -> None:
        try:
            import boto3
        except ImportError:
            raise ConfigError("cluster=ec2 needs boto3: pip install boto3.") from None
        self._cluster, self._say = cluster, say
        self._name = f"expbench-{secrets.token_hex(8)}"
        self._ids: list[str] = []
        self._has_asked = self._has_own_group = False
        with _in_its_own_words("EC2 cannot be reached"):
            self._ec2 = boto3.Session(region_name=cluster.region).client("ec2")

    def start(self, count: int) -> list[Instance]:
        cluster = self._cluster
        with _in_its_own_words(f"EC2 refused {count} x {cluster.instance_type}"):
            kinds = self._ec2.describe_instance_types(InstanceTypes=[cluster.instance_type])
            request = _request(cluster, count, self._name, *kinds["InstanceTypes"])
            if request.get("Placement") == {"GroupName": self._name} and not self._has_own_group:
                self._ec2.create_placement_group(GroupName=self._name, Strategy="cluster")
                self._has_own_group = True
            self._has_asked = True
            ids = _ids(self._ec2.run_instances(**request))
            self._ids += ids
            self._say(f"Started {', '.join(ids)}, tagged {TAG}={self._name}")
            self._ec2.get_waiter("instance_running").wait(InstanceIds=ids, WaiterConfig=_POLL)
            groups = self._ec2.describe_instances(InstanceIds=ids)["Reservations"]
        return [self._instance(found) for group in groups for found in group["Instances"]]

    def give_back(self) -> None:
        lead = (
            f"Instances tagged {TAG}={self._name} may run on until cluster.self_destruct_min: "
            "terminate them yourself"
        )
        with _in_its_own_words(lead):
            ids = self._ids
            if self._has_asked and not ids:  # the answer may have been cut off
                ours = [{"Name": f"tag:{TAG}", "Values": [self._name]}]
                groups = self._ec2.describe_instances(Filters=ours)["Reservations"]
                ids = [each for group in groups for each in _ids(group)]
            if ids:
                self._ec2.terminate_instances(InstanceIds=ids)
                self._say(f"Terminated {', '.join(ids)}")
        if self._has_own_group:
            try:
                with _in_its_own_words(f"The empty placement group {self._name} is left"):
                    if ids:
                        waiter = self._ec2.get_waiter("instance_terminated")
                        waiter.wait(InstanceIds=ids, WaiterConfig=_POLL)
                    self._ec2.delete_placement_group(GroupName=self._name)
            except ConfigError as error:  # it costs nothing
                self._say(f"warning: {error}")

    def _instance(self, found: dict[str, Any]) -> Instance:
        private = found["PrivateIpAddress"]
        address = private if self._cluster.private_addresses else found.get("PublicIpAddress")
        if not address:
            raise ConfigError(
                f"{found['InstanceId']} got no public address: choose a public cluster.subnet, or "
                "use cluster.private_addresses=true from inside the VPC."
            )
        return Instance(address, private)


def describe_request(cluster: Cluster, count: int) -> dict[str, Any]:
    """Without asking AWS, and so as for a type that has EFA and can join a placement group."""
    kind = {
        "NetworkInfo": {"EfaSupported": True},
        "PlacementGroupInfo": {"SupportedStrategies": ["cluster"]},
    }
    return _request(cluster, count, "expbench-TOKEN", kind)


def _request(cluster: Cluster, count: int, name: str, kind: dict[str, Any]) -> dict[str, Any]:
    group = cluster.placement_group
    if group == "auto":
        strategies = kind.get("PlacementGroupInfo", {}).get("SupportedStrategies", ())
        group = name if "cluster" in strategies else None
    tags = [{"Key": key, "Value": name} for key in ("Name", TAG)]
    request = {
        "InstanceType": cluster.instance_type,
        "ImageId": cluster.image,
        "MinCount": count,
        "MaxCount": count,
        "KeyName": cluster.key_name,
        "Placement": group and {"GroupName": group},
        "InstanceMarketOptions": cluster.spot and {"MarketType": "spot"},
        "NetworkInterfaces": _interfaces(cluster, kind.get("NetworkInfo", {})),
        "TagSpecifications": [{"ResourceType": "instance", "Tags": tags}],
        "InstanceInitiatedShutdownBehavior": "terminate",
        "UserData": f"#!/bin/sh\nshutdown -h +{cluster.self_destruct_min}\n",
    }
    return {key: value for key, value in request.items() if value}


def _interfaces(cluster: Cluster, network: dict[str, Any]) -> list[dict[str, Any]]:
    """EC2 gives no public address to an instance with several, so it then has one EFA only."""
    has_efa = cluster.efa and network.get("EfaSupported")
    cards = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 1)
    common = {
        "SubnetId": cluster.subnet,
        "Groups": cluster.security_groups,
        "InterfaceType": has_efa and "efa",
        "AssociatePublicIpAddress": not cluster.private_addresses,
    }
    return [
        {"DeviceIndex": min(card, 1), "NetworkCardIndex": card, "DeleteOnTermination": True}
        | {key: value for key, value in common.items() if value}
        for card in range(cards if has_efa and cluster.private_addresses else 1)
    ]


def _ids(reservation: dict[str, Any]) -> list[str]:
    return [instance["InstanceId"] for instance in reservation["Instances"]]


@contextmanager
def _in_its_own_words(lead: str) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise ConfigError(f"{lead}: {error}") from None
