"""Keep one test node for each running instance, wired as moto's state says."""

import base64
import gzip
import hashlib
import secrets
import time
from dataclasses import replace
from datetime import UTC, datetime

from moto.core.types import Base64EncodedString
from moto.ec2.models.instance_types import INSTANCE_TYPES

from tests.testcloud.aws import account, prices
from tests.testcloud.aws.lifecycle import ENDED
from tests.testcloud.billing import Meters
from tests.testcloud.nodes import power
from tests.testcloud.nodes.firewall import Allow
from tests.testcloud.nodes.guests import Guest
from tests.testcloud.nodes.machine import Gpus, Machine, MachineSpec
from tests.testcloud.nodes.shares import Shares

_BOOTING = "[    0.000000] Booting a test node"


class Machines:
    def __init__(self, folder, guests):
        self._folder, self._guests = folder, guests
        self.store_env = {}  # how a node reaches S3
        self.image_script, self.routed = "", False
        self.hollow = False
        self._shares = Shares(folder / "shares")
        self._running, self._stopped = {}, {}
        self._meters = Meters()

    def node(self, instance_id):
        return self._running[instance_id].node

    def host_key(self, instance_id):
        return self._running[instance_id].first_host_key.rpartition(" ")[0]

    def read_meters(self):
        self._meters.observe(prices.hourly(self._shares.folder / "volumes"))
        return self._meters.rows()

    def reconcile(self):
        self.read_meters()
        instances = {i.id: i for i in account.instances() if i.state in ("pending", "running")}
        for instance_id in self._running.keys() - instances.keys():
            self._guests.dismiss(instance_id)
            self._stopped[instance_id] = self._running.pop(instance_id)
            if account.instance(instance_id).state == "stopped":
                power.switch_off(self._stopped[instance_id])
        for instance_id in list(self._stopped):
            if account.instance(instance_id).state in ENDED:
                self._stopped.pop(instance_id).stop()
        self._shares.export(
            {(t.vpc_id, t.ip_address): t.file_system_id for t in account.mount_targets()}
        )
        for instance in instances.values():
            if instance.id in self._stopped:
                self._guests.admit(replace(_guest(instance), started=time.time()))
                self._running[instance.id] = power.switch_on(self._stopped.pop(instance.id))
            elif instance.id not in self._running:
                folder = self._folder / "nodes" / instance.id
                own = self.store_env | {"AWS_ACCESS_KEY_ID": instance.id}
                spec = _spec(instance, own | self._guests.admit(_guest(instance)))
                spec = replace(spec, startup_script=self.image_script)
                machine = _Hollow() if self.hollow else Machine(spec, folder, self._shares)
                self._running[instance.id] = machine
            if isinstance(self._running[instance.id], _Hollow):
                continue
            machine, groups = self._running[instance.id], instance.nics[0].group_set
            machine.set_public_ip(instance.public_ip if _has_internet_route(instance) else None)
            if self.routed:
                machine.route_outwards()
            if instance.state == "pending":
                continue  # its firewall is still shut, so nothing reaches its sshd
            machine.set_firewall(
                _allowed([r for group in groups for r in group.ingress_rules], instances.values()),
                _allowed([r for group in groups for r in group.egress_rules], instances.values()),
            )

    def close(self):
        for machine in (self._running | self._stopped).values():
            machine.stop()

    def ec2_get_console_output(self, call):
        instance = call.ec2.get_instance(call.params["InstanceId"])
        result = {"InstanceId": instance.id, "Timestamp": datetime.now(UTC)}
        if machine := self._running.get(instance.id):
            shown = time.monotonic() >= instance.host_keys_at
            console = _console(machine.first_host_key) if shown else f"{_BOOTING}\r\n"
            result["Output"] = Base64EncodedString.from_raw_string(console)
        return result


class _Hollow:
    """A machine with no node behind it."""

    def __init__(self):
        blob = b"\0\0\0\x0bssh-ed25519\0\0\0\x20" + secrets.token_bytes(32)
        self.first_host_key = f"ssh-ed25519 {base64.b64encode(blob).decode()} root@hollow"

    def stop(self):
        pass


def _guest(instance):
    zones = {z.name: z.zone_id for z in instance.ec2_backend.describe_availability_zones()}
    market = "spot" if instance.lifecycle == "spot" else "on-demand"
    launched = instance.launch_time.replace(tzinfo=UTC).timestamp()
    return Guest(
        instance.id, instance.instance_type, zones[instance.placement.zone], market, launched
    )


def _spec(instance, environment):
    ec2 = instance.ec2_backend
    prefix_length = ec2.get_vpc(instance.vpc_id).cidr_block.split("/")[1]
    key_pair = ec2.key_pairs.get(instance.key_name)
    user_data = base64.b64decode(str(instance.user_data or ""))
    if user_data.startswith(b"\x1f\x8b"):
        user_data = gzip.decompress(user_data)
    return MachineSpec(
        hostname=instance.private_dns_name.split(".")[0],
        network=instance.vpc_id,
        private_address=f"{instance.private_ip}/{prefix_length}",
        authorized_keys=(key_pair.material_public.decode(),) if key_pair else (),
        user_data=user_data.decode(errors="replace"),
        gpus=_gpus(instance.instance_type),
        environment=environment,
    )


def _gpus(instance_type):
    for gpu in INSTANCE_TYPES[instance_type].get("GpuInfo", {}).get("Gpus", []):
        if gpu["Manufacturer"] == "NVIDIA":  # a fraction of a GPU has a count of 0
            return Gpus(f"NVIDIA {gpu['Name']}", gpu["Count"] or 1, gpu["MemoryInfo"]["SizeInMiB"])
    return None


def _has_internet_route(instance):
    ec2 = instance.ec2_backend
    if ec2.get_vpc(instance.vpc_id).is_default:
        return True  # moto leaves out the default VPC's gateway
    tables = [table for table in ec2.route_tables.values() if table.vpc_id == instance.vpc_id]
    own = [table for table in tables if instance.subnet_id in table._associations.values()]
    return any(
        route.destination_cidr_block == "0.0.0.0/0"
        and route.gateway
        and route.gateway.id.startswith("igw-")
        for table in own or [table for table in tables if table.main_association_id]
        for route in table.routes
    )


def _allowed(rules, instances):
    allowed = []
    for rule in rules:
        protocol = None if rule.ip_protocol == "-1" else rule.ip_protocol
        ports = (rule.from_port, rule.to_port) if protocol in ("tcp", "udp") else None
        peers = [rule.ip_range["CidrIp"]] if "CidrIp" in rule.ip_range else []
        peers += [
            instance.private_ip
            for instance in instances
            if rule.source_group.get("GroupId") in {g.id for g in instance.nics[0].group_set}
        ]
        allowed += [Allow(peer, protocol, ports) for peer in peers]
    return allowed


def _console(host_key):
    _, blob, comment = host_key.split()
    digest = base64.b64encode(hashlib.sha256(base64.b64decode(blob)).digest()).decode()
    lines = [
        _BOOTING,
        "<14>cloud-init: -----BEGIN SSH HOST KEY FINGERPRINTS-----",
        f"<14>cloud-init: 256 SHA256:{digest.rstrip('=')} {comment} (ED25519)",
        "<14>cloud-init: -----END SSH HOST KEY FINGERPRINTS-----",
        "-----BEGIN SSH HOST KEY KEYS-----",
        host_key,
        "-----END SSH HOST KEY KEYS-----",
    ]
    return "".join(f"{line}\r\n" for line in lines)  # a serial console's line ends
