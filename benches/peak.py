"""Run a command on Linux, and print its time and its peak of anonymous memory, which leaves out mapped files."""

import subprocess
import sys
import time
from pathlib import Path

POLL_SECONDS = 0.02


def main() -> None:
    start, peak_kib = time.perf_counter(), 0
    with subprocess.Popen(sys.argv[1:]) as process:
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak_kib = max([peak_kib, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
            time.sleep(POLL_SECONDS)
    print(f"{time.perf_counter() - start:.0f} s, {peak_kib * 1024 / 1e9:.2f} GB of anonymous memory")
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
