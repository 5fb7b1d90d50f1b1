"""Times tcgan beside its peers, taking turns, and prints the ratios. Run it on an idle machine."""

import argparse
import os
import re
import runpy
import tempfile
from contextlib import chdir
from pathlib import Path

from benchmarks import commands, scaling, training
from benchmarks.race import run
from tcgan.system import device


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a regular expression for the jobs' names")
    parser.add_argument("--large", action="store_true", help="also the jobs that take minutes each on a CPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--photos", type=Path, help="class folders of photographs, instead of made-up ones")
    parser.add_argument("--peers", help="a Python file whose peers(race) gives more sides for a race, by name")
    options = parser.parse_args()
    more_peers = runpy.run_path(options.peers)["peers"] if options.peers else lambda race: {}
    photos = options.photos and options.photos.resolve()
    print(f"On {device.description()}. A ratio is the peer's time over tcgan's.")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["TCGAN_CACHE"] = str(Path("cache").resolve())
        for race in [*training.races(), *commands.races(photos)]:
            if re.search(options.only, race.name) and (options.large or not race.is_large):
                run(race._replace(peers=race.peers | more_peers(race)), 1 if race.is_large else options.repeats)
        for name, measure in scaling.jobs(options.large).items():
            if re.search(options.only, name):
                measure()


if __name__ == "__main__":
    main()
