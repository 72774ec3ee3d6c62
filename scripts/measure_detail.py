"""Usage: python scripts/measure_detail.py DAVIS

Measures the restoration of keyframe detail in generated frames, against Lanczos upscaling.
"""

import sys
from pathlib import Path

from framer.evaluation.detail_restoration import measure_detail_restoration
from framer.utils.devices import resolve_device

if __name__ == "__main__":
    for line in measure_detail_restoration(Path(sys.argv[1]), resolve_device(None)):
        print(line, flush=True)
