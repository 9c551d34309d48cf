"""What each part of SD 1.5 costs, for sizing a cluster: python -m tests.benchmarks.parts [MODEL]

One part is built at a time, for one GPU type.
"""

import re
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.build import RANGES
from tests.benchmarks.measure import trt_build
from tests.support.models import write_folder


def main(work, model):
    print("| Part | Hash | Baked plan | Its RAM | Its size | Swappable plan | Its size |\n" + "|---" * 7 + "|")
    for part in ("text_encoder", "unet", "vae_decoder", "vae_encoder"):
        request = (model, *RANGES, "--parts", part, "--cache-dir", work / "cache")
        baked, swappable = (trt_build(*request, "--gpu", "sm89", *flags) for flags in ((), ["--swappable"]))
        stages = dict(re.findall(r"(\w+) done in ([\d.]+) s", baked["log"]))
        sizes = [f"{result['engines'][part]['size'] / 1e6:.0f} MB" for result in (baked, swappable)]
        cells = [f"{stages['hash']} s"]
        cells += [f"{baked['seconds']:.0f} s", f"{baked['memory'] / 1e9:.1f} GB", sizes[0]]
        print("|", " | ".join([part, *cells, f"{swappable['seconds']:.0f} s", sizes[1]]), "|", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1] if sys.argv[1:] else write_folder(Path(folder) / "model", "sd15"))
