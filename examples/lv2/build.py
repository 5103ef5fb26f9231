"""Builds the model of `examples/pedal.py` as an LV2 plug-in. It needs the LV2 headers (lv2-dev).

python examples/lv2/build.py ~/.lv2
lv2apply -i guitar.wav -o out.wav -c drive 0.7 urn:tickwise:pedal
"""

import argparse
import runpy
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where your host looks for plug-ins")
    bundle = parser.parse_args().folder / "tickwise-pedal.lv2"
    bundle.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as exported:
        runpy.run_path(str(HERE.parent / "pedal.py"))["compiled"]().export_c(exported, "pedal")
        flags = ["-O2", "-march=native", "-shared", "-fPIC", "-fvisibility=hidden", "-I", exported]
        sources = [HERE / "plugin.c", Path(exported, "pedal.c")]
        subprocess.run(["cc", *flags, *sources, "-o", bundle / "pedal.so", "-lm"], check=True)
    shutil.copy(HERE / "manifest.ttl", bundle)
    print(f"Wrote {bundle}")


if __name__ == "__main__":
    main()
