"""One job done by tcgan and by its peers."""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from tcgan.system import device

Side = Callable[[], Callable[[], object]]  # sets up and warms up, and gives the work to be timed


class Race(NamedTuple):
    name: str
    items: int  # images, or whatever the job counts
    ours: dict[str, Side]
    peers: dict[str, Side]
    is_large: bool = False
    details: object = None  # for a peer that is defined elsewhere


def command(*words):
    subprocess.run([sys.executable, "-m", "tcgan", *map(str, words)], check=True, capture_output=True)


def run(race, repeats):
    works = {name: side() for name, side in (race.ours | race.peers).items()}
    seconds, memory = dict.fromkeys(works, float("inf")), dict.fromkeys(works, "")
    for _ in range(repeats):
        for name, work in works.items():
            if on_cuda := device.device().type == "cuda":
                torch.cuda.reset_peak_memory_stats()
                held = torch.cuda.memory_allocated()
            started = time.perf_counter()
            work()
            device.synchronize()
            seconds[name] = min(seconds[name], time.perf_counter() - started)
            if on_cuda:
                memory[name] = f", {(torch.cuda.max_memory_allocated() - held) / 2**20:,.0f} MiB beyond its state"
    print(race.name)
    for name, taken in seconds.items():
        ratios = [f"{seconds[peer] / taken:.2f}× {peer}" for peer in race.peers if name in race.ours]
        print(f"  {name:28}{taken:8.2f} s {race.items / taken:10,.2f}/s{memory[name]}  {', '.join(ratios)}", flush=True)
