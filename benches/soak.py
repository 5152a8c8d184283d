"""Keeps a recorder under load while clients hang up and the upstream restarts, and prints its memory and
open files each minute. Usage: soak.py [MINUTES]"""

import contextlib
import http.client
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

from harness import chat_body, free_port, recorder, sim, tailgate

CLIENTS = 32
RESTARTS_A_MINUTE = 3


def client(port: int, seed: int, until: float) -> None:
    rng = random.Random(seed)
    while time.monotonic() < until:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            for _ in range(rng.randint(1, 6)):
                connection.request("POST", "/v1/chat/completions", chat_body(rng.choice([200, 8000, 60_000]), 12))
                if rng.random() < 0.1:
                    break
                reply = connection.getresponse()
                if rng.random() < 0.1 or reply.status != 200:
                    break
                reply.read()
        time.sleep(0.05)


def main(minutes: int) -> None:
    upstream, until = free_port(), time.monotonic() + minutes * 60
    with tempfile.TemporaryDirectory() as folder:
        with recorder(f"http://127.0.0.1:{upstream}", Path(folder), "--rotate-every", "30s", "--inject-usage") as server:
            clients = [threading.Thread(target=client, args=(server.port, seed, until)) for seed in range(CLIENTS)]
            for thread in clients:
                thread.start()
            for minute in range(1, minutes + 1):
                for _ in range(RESTARTS_A_MINUTE):
                    with sim("--step", "20ms", "--prefill-per-token", 0, port=upstream) as model:
                        time.sleep(60 / RESTARTS_A_MINUTE - 0.5)
                        memory, files = server.memory_kib(), server.open_files()
                        model.process.kill()
                    time.sleep(0.5)
                print(f"minute {minute}: {memory / 1024:.1f} MiB, {files} open files", flush=True)
            for thread in clients:
                thread.join()
            time.sleep(1)
            print(f"idle: {server.memory_kib() / 1024:.1f} MiB, {server.open_files()} open files")
        total = tailgate("report", folder)[1]["runs"][0]["total"]
        print({key: total[key] for key in ("requests", "ok", "cancelled", "failures")})


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
