"""The shell of the CI examples, with stand-ins for tailgate and for the forge."""

import os

import pytest
import yaml
from support import EXAMPLES, run

# A check that ends in an error writes no report.
CASES = [(0, "PASS"), (1, "FAIL"), (3, "NO VERDICT"), (3, None), (2, None)]


def shell_in(folder, exit_code, word):
    report = f"mkdir check; echo '## tailgate: {word}' >check/report.md" if word else ""
    programs = {"tailgate": f"{report}\nexit {exit_code}", "gh": 'cp "$5" posted', "curl": 'cp "${7#body@}" posted'}
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    usual = os.environ | {
        "PATH": f"{folder}:{os.environ['PATH']}",
        "GITHUB_OUTPUT": "output",
        "GITHUB_STEP_SUMMARY": "summary",
    }
    return lambda script, **more: run("bash", "-ec", script, cwd=folder, env=usual | more, check=False).returncode


@pytest.mark.parametrize(("exit_code", "word"), CASES)
@pytest.mark.quick
def test_github_gets_a_comment_and_two_checks_that_tell_a_failure_from_no_verdict(exit_code, word, tmp_path):
    shell, jobs = shell_in(tmp_path, exit_code, word), yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())["jobs"]
    check, post = (shell(step["run"]) for step in jobs["no-regression"]["steps"] if "run" in step)
    passed_on = (tmp_path / "output").read_text().strip().removeprefix("exit_code=")
    conclusive = shell(jobs["conclusive"]["steps"][0]["run"], EXIT_CODE=passed_on)
    assert (check, post, conclusive) == {0: (0, 0, 0), 1: (1, 0, 0), 2: (1, 0, 1), 3: (0, 0, 1)}[exit_code]
    assert (tmp_path / "posted").read_text().startswith(f"## tailgate: {word or 'NO VERDICT'}\n")


@pytest.mark.parametrize(("exit_code", "word"), CASES)
@pytest.mark.quick
def test_gitlab_gets_a_comment_and_the_exit_code(exit_code, word, tmp_path):
    shell, job = (
        shell_in(tmp_path, exit_code, word),
        yaml.safe_load((EXAMPLES / "gitlab-ci.yml").read_text())["tail-latency"],
    )
    assert (shell(*job["script"]), shell(*job["after_script"]), job["allow_failure"]) == (exit_code, 0, {"exit_codes": 3})
    assert (tmp_path / "posted").read_text().startswith(f"## tailgate: {word or 'NO VERDICT'}\n")
