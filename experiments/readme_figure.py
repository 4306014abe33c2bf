"""Draws the README's figure. Run it again when the calibration or the simulator changes.

python experiments/readme_figure.py
"""

from io import BytesIO
from pathlib import Path

from PIL import Image

import kvsim

FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "token_sources.png"


def main() -> None:
    study = kvsim.sweep(
        "qwen3.5-b200", concurrency=[16, 24, 32, 48, 64], vary={"host.size": [0, "415GB"]}, seeds=5
    )
    study.figure("token_sources", FIGURE, overwrite=True)
    # A chart has few colours, so a palette makes the file far smaller.
    with Image.open(BytesIO(FIGURE.read_bytes())) as image:
        image.convert("RGB").quantize(128, dither=Image.Dither.NONE).save(FIGURE, optimize=True)
    print(study)
    print(f"{FIGURE}: {FIGURE.stat().st_size / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
