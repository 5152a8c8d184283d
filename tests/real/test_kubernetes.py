"""examples/kubernetes on a real control plane. There is no kubelet, so the tests run the containers' commands."""

import json
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from harness import TAILGATE, free_port, serving, sim, tailgate
from support import EXAMPLES, chat, is_ok, open_stream, run, synth, time_from_now, wait_for

MANIFESTS = EXAMPLES / "kubernetes"
PODS = {"tailgate-recorder": 3, "llm": 2, "tailgate-check": 1, "tailgate-shards": 3}


@pytest.fixture(scope="module")
def kubectl(needs, tmp_path_factory):
    """etcd, the API server and the controllers that make pods, with a namespace that enforces `restricted`."""
    folder, token, client = tmp_path_factory.mktemp("cluster"), secrets.token_hex(16), needs("kubectl")
    etcd_port, peer_port, api_port = free_port(), free_port(), free_port()
    etcd, peer, config = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}", folder / "kubeconfig"
    run(needs("openssl"), "genrsa", "-out", folder / "accounts.key", 2048)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{api_port}", "certificate-authority": f"{folder}/apiserver.crt"}
    settings = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "llm"}}],
        "current-context": "test",
    }
    config.write_text(json.dumps(settings))

    def kubectl(*words, **options):
        return run(client, f"--kubeconfig={config}", f"--cache-dir={folder}/cache", *words, **options)

    database = f"""--data-dir={folder}/etcd --listen-client-urls={etcd} --advertise-client-urls={etcd}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"""
    api = f"""--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={api_port}
        --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 --cert-dir={folder}
        --token-auth-file={folder}/tokens.csv --authorization-mode=RBAC --service-account-issuer=tests
        --service-account-key-file={folder}/accounts.key --service-account-signing-key-file={folder}/accounts.key"""
    controllers = f"""--kubeconfig={config} --secure-port=0 --leader-elect=false
        --controllers=deployment,replicaset,job,serviceaccount"""
    with ExitStack() as plane:

        def start(name, flags, port):
            # Their data is thrown away, and the API server takes long to stop gracefully.
            plane.callback(plane.enter_context(serving([needs(name), *flags.split()], port)).process.kill)

        start("etcd", database, etcd_port)
        start("kube-apiserver", api, api_port)
        wait_for(lambda: kubectl("get", "--raw=/readyz", check=False).returncode == 0, "the API server", every=0.5)
        # It listens on no port of its own.
        start("kube-controller-manager", controllers, api_port)
        kubectl("create", "namespace", "llm")
        kubectl(
            "label", "namespace", "llm", *(f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        )
        yield kubectl


def listed(kubectl, kind):
    return json.loads(kubectl("get", kind, "-o", "json").stdout)["items"]


@pytest.fixture(scope="module")
def pods(kubectl):
    """The pods that the controllers made of each manifest."""
    kubectl("create", "--validate=strict", "--warnings-as-errors", "-f", MANIFESTS)
    wait_for(lambda: len(listed(kubectl, "pods")) == sum(PODS.values()), "the pods", every=0.5)
    made = listed(kubectl, "pods")
    return {name: [pod for pod in made if pod["metadata"]["name"].startswith(name)] for name in PODS}


def containers(pod):
    return pod["spec"].get("initContainers", []) + pod["spec"]["containers"]


def flag(container, name):
    return next(word.split("=", 1)[1] for word in container["args"] if word.startswith(f"{name}="))


def test_the_namespace_refuses_a_pod_that_is_not_restricted(kubectl, pods):
    spec = json.loads(json.dumps(pods["tailgate-check"][0]["spec"]))
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "copy"}, "spec": spec}
    kubectl("create", "--dry-run=server", "-f", "-", input=json.dumps(pod))
    del spec["securityContext"]["runAsNonRoot"]
    refused = kubectl("create", "--dry-run=server", "-f", "-", input=json.dumps(pod), check=False)
    assert refused.returncode and 'violates PodSecurity "restricted:latest": runAsNonRoot' in refused.stderr


def test_every_pod_is_admitted_guaranteed_read_only_and_out_of_the_mesh(pods):
    assert {name: len(made) for name, made in pods.items()} == PODS
    image = run(TAILGATE, "--version").stdout.strip().replace(" ", ":")
    for pod in (made[0] for made in pods.values()):
        assert pod["status"]["qosClass"] == "Guaranteed"
        assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
        assert pod["metadata"]["annotations"]["linkerd.io/inject"] == "disabled"
        assert all(each["securityContext"]["readOnlyRootFilesystem"] and each["image"] == image for each in containers(pod))


def test_the_grace_period_covers_the_drain_and_the_upload(pods):
    for pod in (pods["tailgate-recorder"][0], pods["llm"][0]):
        delays = sum(each["lifecycle"]["preStop"]["sleep"]["seconds"] for each in containers(pod) if "lifecycle" in each)
        timeouts = (
            int(flag(containers(pod)[0], name).removesuffix("s")) for name in ("--drain-timeout", "--upload-timeout")
        )
        assert pod["spec"]["terminationGracePeriodSeconds"] > delays + sum(timeouts)


def test_a_failed_benchmark_is_not_tried_again(kubectl, pods):
    for name in ("tailgate-check", "tailgate-shards"):
        for pod in pods[name]:
            assert pod["spec"]["restartPolicy"] == "Never"
            failed = json.dumps({"status": {"phase": "Failed"}})
            kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=merge", "-p", failed)

    def given_up():
        jobs = listed(kubectl, "jobs")
        return all(any(each["type"] == "Failed" for each in job["status"].get("conditions", [])) for job in jobs)

    wait_for(given_up, "both Jobs to fail", every=0.5)
    assert len(listed(kubectl, "pods")) == sum(PODS.values())


def test_the_command_in_the_manifest_sets_the_shards_start(kubectl):
    start = time_from_now(300)
    filled = kubectl("set", "env", "--local", "-f", MANIFESTS / "shards.yaml", "-o", "yaml", f"START_AT={start}").stdout
    job = json.loads(kubectl("create", "--dry-run=server", "-o", "json", "-f", "-", input=filled).stdout)
    assert job["spec"]["template"]["spec"]["containers"][0]["env"][0] == {"name": "START_AT", "value": start}


class Node:
    """Does a kubelet's part: makes a container's variables, volumes and command, with loopback for every address."""

    def __init__(self, folder, store, servers):
        self.folder, self.servers, self.ports = folder, servers, {}
        self.secrets = {"tailgate-s3": store.environment, "tailgate-hash-key": {"hash-key": secrets.token_hex(32)}}

    def port(self, number):
        return self.ports.setdefault(int(number), free_port())

    def url(self, pod, port_name):
        (number,) = (
            port["containerPort"] for each in containers(pod) for port in each["ports"] if port["name"] == port_name
        )
        return f"http://127.0.0.1:{self.port(number)}"

    def variables(self, pod, container):
        found = {}
        for source in container.get("envFrom", []):
            found |= self.secrets[source["secretRef"]["name"]]
        for variable in container.get("env", []):
            source = variable.get("valueFrom", {})
            if "fieldRef" in source:
                kind, key = re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", source["fieldRef"]["fieldPath"]).groups()
                found[variable["name"]] = pod["metadata"][kind][key]
            elif "secretKeyRef" in source:
                assert source["secretKeyRef"]["optional"]
            else:
                found[variable["name"]] = variable.get("value", "")
        return found

    def mount(self, pod, mount):
        (volume,) = (volume for volume in pod["spec"]["volumes"] if volume["name"] == mount["name"])
        folder = self.folder / mount["name"]
        folder.mkdir(exist_ok=True)
        for name, content in self.secrets[volume["secret"]["secretName"]].items() if "secret" in volume else ():
            (folder / name).write_text(content)
            (folder / name).chmod(volume["secret"]["defaultMode"])
        return folder

    def command(self, pod, container, **overrides):
        variables = self.variables(pod, container) | overrides
        line = re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], "\n".join(container["args"]))
        line = re.sub(r"(?:0\.0\.0\.0|127\.0\.0\.1):(\d+)", lambda port: f"127.0.0.1:{self.port(port[1])}", line)
        line = re.sub(r"http://([a-z][\w.-]*:\d+)", lambda name: self.servers[name[1]].url, line)
        for mount in container.get("volumeMounts", []):
            line = line.replace(f"={mount['mountPath']}", f"={self.mount(pod, mount)}")
        # Under a read-only root, nothing but the volumes can be written.
        variables |= {"TMPDIR": "/proc", "HOME": "/proc"}
        return [
            "env",
            "-i",
            "-C",
            "/proc",
            *(f"{name}={value}" for name, value in variables.items()),
            TAILGATE,
            *line.split("\n"),
        ]


@pytest.mark.parametrize("name", ["tailgate-recorder", "llm"])
def test_the_recorders_command_passes_its_probes_drains_and_uploads(kubectl, pods, store, tmp_path, name):
    pod = pods[name][0]
    (service,) = (each["spec"] for each in listed(kubectl, "services") if each["metadata"]["name"] == name)
    assert service["selector"].items() <= pod["metadata"]["labels"].items()
    with sim() as server, ExitStack() as running:
        node, started = Node(tmp_path, store, {"llm:8000": server}), []
        for each in containers(pod):
            started.append(
                running.enter_context(serving(node.command(pod, each), node.port(each["ports"][0]["containerPort"])))
            )
        probes = {
            (each["name"], kind): node.url(pod, each[kind]["httpGet"]["port"]) + each[kind]["httpGet"]["path"]
            for each in containers(pod)
            for kind in ("readinessProbe", "livenessProbe")
            if kind in each
        }
        wait_for(lambda: all(map(is_ok, probes.values())), "the probes")
        url = node.url(pod, service["ports"][0]["targetPort"])
        chat(url)
        with open_stream(url, tokens=150) as stream:
            started[0].process.terminate()
            wait_for(lambda: not is_ok(probes["recorder", "readinessProbe"]), "the drain")
            assert is_ok(probes["recorder", "livenessProbe"])
            assert stream.read().endswith(b"data: [DONE]\n\n")
        assert started[0].process.wait(60) == 0
    assert [row["outcome"] for row in store.rows(flag(containers(pod)[0], "--out"))] == ["ok", "ok"]


def job_name(pod):
    return pod["metadata"]["labels"]["batch.kubernetes.io/job-name"]


def test_the_check_jobs_command_stores_its_runs_and_its_verdict(pods, store, tmp_path):
    (pod,) = pods["tailgate-check"]
    synth("s3://tailgate/peak.parquet", requests=24)
    with sim("--step", "20ms") as baseline, sim("--step", "60ms") as candidate:
        node = Node(tmp_path, store, {"llm-baseline:8000": baseline, "llm-candidate:8000": candidate})
        command = node.command(pod, containers(pod)[0])
        ran = run(*command, "--accept", "client_lag", check=False)
    assert ran.returncode == 1, ran.stdout + ran.stderr
    folder = f"s3://tailgate/checks/{job_name(pod)}"
    assert json.loads(store.read(f"{folder}/report.json"))["verdict"] == "fail"
    assert sum(name.endswith(".parquet") for name in store.names(folder)) == 6


def test_the_indexed_jobs_commands_store_one_run(pods, store, tmp_path):
    shards = pods["tailgate-shards"]
    synth("s3://tailgate/peak.parquet")
    with sim("--step", "50ms") as server, ThreadPoolExecutor() as pool:
        node, start = Node(tmp_path, store, {"llm-candidate:8000": server}), time_from_now(5)
        commands = [node.command(pod, containers(pod)[0], START_AT=start) for pod in shards]
        for ran in pool.map(lambda command: run(*command, "--accept", "client_lag", check=False), commands):
            assert ran.returncode == 0, ran.stdout + ran.stderr
    folder = f"s3://tailgate/runs/{job_name(shards[0])}"
    assert store.names(folder) == [f"shard-{index}-of-3.parquet" for index in range(3)]
    report = tailgate("report", folder)[1]
    assert report["runs"][0]["total"]["ok"] == 30
    assert not [caveat for caveat in report["caveats"] if caveat["kind"] == "shards"]
