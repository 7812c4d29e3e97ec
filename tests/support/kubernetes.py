"""A real Kubernetes API server on loopback. No kubelet runs, so a test writes pods' status."""

import contextlib
import json
import os
import secrets
import ssl
import subprocess
import time
from pathlib import Path

import httpx2
import trustme
import yaml

from tests.support.ports import free_ports
from tests.support.waiting import program

CHART = Path(__file__).parents[2] / "configs/helm"


def helm(*arguments, values=None):
    """Never with a cluster."""
    command = [program("helm"), *arguments, CHART, "--values=-", f"--kubeconfig={os.devnull}"]
    return subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)


def render_chart(namespace="serving", **values):
    result = helm("template", "front", f"--namespace={namespace}", values=values)
    assert result.returncode == 0, result.stderr
    return list(yaml.safe_load_all(result.stdout))


def only(kind, manifests):
    (manifest,) = (each for each in manifests if each["kind"] == kind)
    return manifest


class Cluster:
    def __init__(self, folder):
        self.folder, self._token = folder, secrets.token_hex()
        self.port, etcd_port, peer_port = free_ports(3)
        self._etcd_url, self._peer_url = (f"http://127.0.0.1:{p}" for p in (etcd_port, peer_port))
        authority, self.ca_file = trustme.CA(), folder / "ca.crt"
        authority.cert_pem.write_to_path(self.ca_file)
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(folder / "server.crt")
        certificate.private_key_pem.write_to_path(folder / "server.key")
        (folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        self._client = httpx2.Client(
            base_url=f"https://127.0.0.1:{self.port}",
            headers={"authorization": f"Bearer {self._token}"},
            verify=ssl.create_default_context(cafile=self.ca_file),
            trust_env=False,
            timeout=30,
        )
        self._processes = {}

    def start(self):
        self._run(
            "etcd",
            "--data-dir=etcd",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls={self._peer_url}",
            f"--initial-advertise-peer-urls={self._peer_url}",
            f"--initial-cluster=default={self._peer_url}",
            "--heartbeat-interval=20",
            "--election-timeout=100",
        )
        self.start_api_server()

    def stop(self):
        for name in list(self._processes):
            self.kill(name)
        self._client.close()

    def start_api_server(self):
        process = self._run(
            "kube-apiserver",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            f"--etcd-servers={self._etcd_url}",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer=https://127.0.0.1:{self.port}",
            "--service-account-key-file=server.key",
            "--service-account-signing-key-file=server.key",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount",  # nothing makes the default accounts
            "--enable-priority-and-fairness=false",
            "--watch-cache=false",  # so that compacting etcd expires a watch
        )
        limit = time.monotonic() + 120
        while process.poll() is None and time.monotonic() < limit:
            with contextlib.suppress(httpx2.TransportError):
                if self._client.get("/readyz").is_success:
                    return
            time.sleep(0.1)
        raise AssertionError((self.folder / "kube-apiserver.log").read_text()[-3000:])

    def kill(self, name):
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def forget_history(self):
        """No watch can then resume from a version that it has seen."""
        for _ in range(2):
            revision = self.new_namespace()["metadata"]["resourceVersion"]
        url = f"{self._etcd_url}/v3/kv/compaction"
        httpx2.post(url, json={"revision": revision}, trust_env=False).raise_for_status()

    def kubeconfig(self, path, namespace, **user):
        """The administrator's, unless other credentials are given."""
        cluster = {"server": str(self._client.base_url), "certificate-authority": str(self.ca_file)}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        content = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user or {"token": self._token}}],
            "contexts": [{"name": "test", "context": context}],
        }
        path.write_text(json.dumps(content))
        return str(path)

    def call(self, method, path, body=None, kind="json", **query):
        headers = {"content-type": f"application/{kind}"}
        reply = self._client.request(method, path, json=body, headers=headers, params=query)
        assert reply.is_success and "warning" not in reply.headers, (reply.text, reply.headers)
        return reply.json()

    def new_namespace(self, **labels):
        metadata = {"generateName": "test-", "labels": labels}
        return self.call("POST", "/api/v1/namespaces", {"metadata": metadata})

    def apply(self, manifest, **query):
        """An unknown field is an error, as with `kubectl apply --validate=strict`."""
        query |= {"fieldManager": "test", "fieldValidation": "Strict"}
        self.call("PATCH", _path_of(manifest), manifest, "apply-patch+yaml", **query)

    def delete(self, manifest):
        self.call("DELETE", _path_of(manifest))

    def token_of(self, account):
        return self.call("POST", _path_of(account) + "/token", {"spec": {}})["status"]["token"]

    def _run(self, name, *flags):
        with (self.folder / f"{name}.log").open("ab") as log:
            command = [program(name), *flags]
            self._processes[name] = subprocess.Popen(command, cwd=self.folder, stderr=log)
        return self._processes[name]


class Pods:
    """Those of a namespace of their own."""

    def __init__(self, cluster):
        self._call = cluster.call
        self.namespace = cluster.new_namespace()["metadata"]["name"]
        self._path = f"/api/v1/namespaces/{self.namespace}/pods"

    def create(self, name, **labels):
        # On a node, or deleting it would skip its termination.
        spec = {"nodeName": "node", "containers": [{"name": "server", "image": "server"}]}
        metadata = {"name": name, "labels": {"app": "vllm"} | labels}
        self._call("POST", self._path, {"metadata": metadata, "spec": spec})

    def run(self, name, *ips, **labels):
        self.create(name, **labels)
        self.set_status(name, podIP=ips[0], podIPs=[{"ip": ip} for ip in ips], phase="Running")
        self.set_ready(name, True)

    def set_ready(self, name, is_ready):
        self.set_status(name, conditions=[{"type": "Ready", "status": str(is_ready)}])

    def set_status(self, name, **status):
        self._call("PATCH", f"{self._path}/{name}/status", {"status": status}, "merge-patch+json")

    def set_labels(self, name, **labels):
        patch = {"metadata": {"labels": labels}}
        self._call("PATCH", f"{self._path}/{name}", patch, "merge-patch+json")

    def delete(self, name, grace_s=0):
        return self._call("DELETE", f"{self._path}/{name}", gracePeriodSeconds=grace_s)


def _path_of(manifest):
    version, metadata = manifest["apiVersion"], manifest["metadata"]
    scope = f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
    root = "/api" if version == "v1" else "/apis"
    return f"{root}/{version}{scope}/{manifest['kind'].lower()}s/{metadata['name']}"
