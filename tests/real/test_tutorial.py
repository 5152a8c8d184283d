"""The tutorial's commands, as they are written. They name their ports, so they need a network of their own."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from harness import ROOT, TAILGATE

pytestmark = pytest.mark.isolated


def test_each_command_of_the_tutorial_answers_as_it_says(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    steps = re.findall(r"```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?", (ROOT / "docs/tutorial.md").read_text(), re.S)
    script = "".join(f"{{\n{commands}}} >{place}.out\necho $? >{place}.code\n" for place, (commands, _) in enumerate(steps))
    variables = os.environ | {"PATH": f"{Path(TAILGATE).resolve().parent}:{os.environ['PATH']}"}
    with subprocess.Popen(["bash", "-c", script], cwd=tmp_path, env=variables, start_new_session=True) as shell:
        try:
            shell.wait(400)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGTERM)
    assert len(steps) >= 5
    for place, (commands, shown) in enumerate(steps):
        said = (tmp_path / f"{place}.out").read_text()
        print(said)
        assert int((tmp_path / f"{place}.code").read_text()) == shown.startswith("FAIL"), commands
        # The tutorial has … for what varies from run to run.
        assert re.match(".*".join(map(re.escape, " ".join(shown.split()).split("…"))), " ".join(said.split())), commands


def test_the_demo_fails_its_slower_candidate(tmp_path):
    subprocess.run([TAILGATE, "demo", "--out", tmp_path / "demo"], check=True, capture_output=True)
    assert json.loads((tmp_path / "demo/report.json").read_text())["verdict"] == "fail"
