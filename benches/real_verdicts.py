"""Runs `tailgate check` on identical llama.cpp servers and on a slower one, and counts the verdicts.
Usage: real_verdicts.py [TIMES]"""

import collections
import sys
import tempfile
from pathlib import Path

from harness import model_server, tailgate

# The fewest requests that can be judged, kept short so that twenty checks take minutes.
TRACE = "time_s,input_tokens,output_tokens\n" + "".join(f"{second},{34 + second % 5},3\n" for second in range(20))


def main(times: int) -> None:
    with tempfile.TemporaryDirectory() as folder, model_server() as baseline:
        trace = Path(folder, "trace.csv")
        trace.write_text(TRACE)
        for name, flags in (("identical", []), ("slower", ["--no-cache-prompt", "--ubatch-size", "16"])):
            verdicts: collections.Counter[str] = collections.Counter()
            with model_server(*flags) as candidate:
                for _ in range(times):
                    sides = ["--baseline", baseline.url, "--candidate", candidate.url]
                    report = tailgate("check", trace, *sides, "--concurrency", 1, "--out", Path(folder, "out"), "--force")[1]
                    verdicts[report["verdict"]] += 1
                    print(f"  {report['verdict']}: {report['headline']}", flush=True)
            print(f"{name}: {dict(verdicts)}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
