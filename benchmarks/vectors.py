"""Real vectors for the index benchmarks: ResNet-18 feature-map cells, of which each photo has hundreds."""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from torch.nn.functional import normalize

from agem.extraction import hardware
from agem.extraction.extractor import to_pixels
from agem.images.loader import load
from agem.images.shapes import Preprocessing
from agem.model.pretrained import load_pretrained
from agem.model.spec import Architecture


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path, help="a .npy file")
    parser.add_argument("--count", type=int, default=1_003_000)
    options = parser.parse_args()
    network, dtype = (
        load_pretrained(Architecture("resnet18", "gem"), None),
        hardware.choose_dtype("auto", torch.device("cpu")),
    )
    network.freeze(dtype)
    files, cells, count = sorted(options.photos.rglob("*.jpg")), [], 0
    for alter in (lambda picture: picture, ImageOps.mirror, ImageOps.flip):
        for file in files:
            if count < options.count:
                pixels = to_pixels(alter(load(file.read_bytes(), Preprocessing(1024))))
                found = network.body(network.stem(pixels).to(dtype))[0][0].flatten(1).T.float()
                cells.append(normalize(found[found.norm(dim=1) > 0]).numpy())
                count += len(cells[-1])
    vectors = np.concatenate(cells)
    np.save(options.out, vectors[np.random.default_rng(0).permutation(len(vectors))[: options.count]])
    print(f"{min(count, options.count):,} vectors of {vectors.shape[1]} dimensions")


if __name__ == "__main__":
    main()
