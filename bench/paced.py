"""Runs `attn bench` a burst at a time."""

import json
import subprocess
import tempfile
from pathlib import Path


class Ours:
    """An `attn bench` of one workload, which runs a burst whenever it is told to."""

    def __init__(self, command: list[str], name: str, rounds: int, folder: Path) -> None:
        self.name, self.rounds, self.results = (
            name,
            rounds,
            Path(tempfile.mkdtemp(dir=folder), "results.json"),
        )
        options = ["--paced", "--workloads", name, "--rounds", str(rounds), "--json", str(self.results)]
        self.process = subprocess.Popen(
            [*command, *options], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )

    def wait(self) -> None:
        assert self.process.stdout
        while self.process.stdout.readline() not in ("ready\n", ""):
            pass

    def burst(self) -> None:
        print(file=self.process.stdin, flush=True)
        self.wait()

    def result(self) -> float:
        if self.process.wait():
            raise SystemExit(f"attn failed on {self.name}")
        return float(json.loads(self.results.read_text())[0]["us"])
