"""An object store, the example proxies and small clients, for the tests of deployments."""

import json
import os
import re
import secrets
import subprocess
import time
import urllib.request
from contextlib import ExitStack, contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
from harness import ROOT, TAILGATE, free_port, get, serving
from pyarrow import fs

EXAMPLES = ROOT / "examples"


def run(*words, check=True, **options):
    ran = subprocess.run([str(word) for word in words], capture_output=True, text=True, timeout=120, check=False, **options)
    assert not (check and ran.returncode), f"{words} exited with {ran.returncode}:\n{ran.stdout}{ran.stderr}"
    return ran


def wait_for(condition, what, every=0.05):
    deadline = time.monotonic() + 90
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(every)
    return value


def is_ok(url):
    try:
        get(url)
    except OSError:
        return False
    return True


def metric(admin_port, name):
    return float(re.search(rf"^tailgate_{name} (\S+)$", get(f"http://127.0.0.1:{admin_port}/metrics"), re.M)[1])


def chat_request(url, messages, tokens=4, name="chat", stream=False):
    body = {"model": "m", "messages": messages, "max_tokens": tokens, "ignore_eos": True, "stream": stream}
    return urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), {"x-tailgate-class": name})


def user(text):
    return {"role": "user", "content": text}


def chat(url, messages=None, **options):
    """Gives the reply's message. Anything but a 200 raises."""
    with urllib.request.urlopen(chat_request(url, messages or [user("hello")], **options), timeout=30) as reply:
        return json.load(reply)["choices"][0]["message"]


@contextmanager
def open_stream(url, tokens):
    """A stream whose first event has arrived."""
    with urllib.request.urlopen(chat_request(url, [user("hello")], tokens, stream=True), timeout=30) as reply:
        assert reply.readline().startswith(b"data:")
        yield reply


def synth(out, requests=30, rate=30):
    run(TAILGATE, "synth", "--requests", requests, "--rate", rate, "--input-tokens", 100, "--output-tokens", 4, "--out", out)


def time_from_now(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(int(time.time() + seconds)))


def replaced(text, replacements):
    """An example with this test's ports and paths in it. Each must occur, so that none is left as it was."""
    assert all(old in text for old in replacements), replacements
    return re.sub("|".join(map(re.escape, replacements)), lambda found: str(replacements[found[0]]), text)


@contextmanager
def nginx(program, folder, recorder_ports, server_port):
    """Runs examples/proxies/nginx.conf."""
    port, snippet = free_port(), (EXAMPLES / "proxies/nginx.conf").read_text()
    line = re.search(r".*server 127.0.0.1:8080 .*\n", snippet)[0]
    lines = "".join(line.replace("8080", str(recorder_port)) for recorder_port in recorder_ports)
    snippet = replaced(snippet, {line: lines, ":8000": f":{server_port}", ":8088": f":{port}"})
    paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        f"daemon off; pid {folder}/nginx.pid; events {{}} http {{ access_log off; {paths}\n{snippet} }}"
    )
    with serving([program, "-e", "stderr", "-c", folder / "nginx.conf"], port) as server:
        yield server


@contextmanager
def envoy(program, folder, recorder_port, admin_port, server_port):
    """Runs examples/proxies/envoy.yaml."""
    port = free_port()
    ports = {"8088": port, "8080": recorder_port, "9090": admin_port, "8000": server_port}
    (folder / "envoy.yaml").write_text(replaced((EXAMPLES / "proxies/envoy.yaml").read_text(), ports))
    with serving([program, "-c", folder / "envoy.yaml", "--concurrency", 1, "--disable-hot-restart"], port) as server:
        yield server


class Store:
    """MinIO on loopback, and Arrow's S3 client as a second opinion on what it holds."""

    def __init__(self, program, folder):
        self.program, self.folder, self.port = program, folder, free_port()
        self.running, self.process = ExitStack(), None
        self.key, self.secret = "tailgate-tests", secrets.token_hex(20)
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.url,
        }
        # Otherwise Arrow's AWS SDK looks for a cloud's metadata service, even when it has keys.
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        self.files = fs.S3FileSystem(
            access_key=self.key,
            secret_key=self.secret,
            region="us-east-1",
            endpoint_override=self.url,
            allow_bucket_creation=True,
        )

    def start(self):
        settings = ["MINIO_UPDATE=off", "MINIO_BROWSER=off", "MINIO_CALLHOME_ENABLE=off"]
        settings += [f"MINIO_ROOT_USER={self.key}", f"MINIO_ROOT_PASSWORD={self.secret}"]
        flags = ["--address", f"127.0.0.1:{self.port}", "--certs-dir", self.folder / "certs"]
        command = ["env", *settings, self.program, "server", *flags, self.folder / "data"]
        self.process = self.running.enter_context(serving(command, self.port)).process
        wait_for(lambda: is_ok(f"{self.url}/minio/health/cluster"), "MinIO")

    def kill(self):
        self.process.kill()
        self.running.close()

    def names(self, folder):
        found = self.files.get_file_info(fs.FileSelector(folder.removeprefix("s3://"), allow_not_found=True, recursive=True))
        return sorted(info.base_name for info in found if info.is_file)

    def read(self, url):
        with self.files.open_input_stream(url.removeprefix("s3://")) as stream:
            return stream.read()

    def write(self, url, content):
        with self.files.open_output_stream(url.removeprefix("s3://")) as stream:
            stream.write(content)

    def rows(self, folder):
        """The rows of every object in a folder, all of which must be Parquet."""
        tables = (pq.read_table(pa.BufferReader(self.read(f"{folder}/{name}"))) for name in self.names(folder))
        return [row for table in tables for row in table.select(["id", "class", "outcome"]).to_pylist()]
