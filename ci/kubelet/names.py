"""Stands in for a cluster's DNS, with a hosts file that all pods read."""

from pathlib import Path

from api import Api

# The file never shrinks, so one write replaces all of it.
FILE_BYTES = 4096


def publish(api: Api, hosts: Path) -> None:
    """Names each ready endpoint of a Service as HOSTNAME.SERVICE.NAMESPACE.svc."""
    lines = []
    for endpoints in api.get("/apis/discovery.k8s.io/v1/endpointslices")["items"]:
        metadata = endpoints["metadata"]
        domain = f"{metadata['labels']['kubernetes.io/service-name']}.{metadata['namespace']}.svc"
        for endpoint in endpoints["endpoints"] or []:
            if "hostname" in endpoint and endpoint["conditions"]["ready"]:
                lines.append(f"{endpoint['addresses'][0]} {endpoint['hostname']}.{domain}")
    with hosts.open("r+") as file:
        file.write("\n".join(lines).ljust(FILE_BYTES, "\n"))
