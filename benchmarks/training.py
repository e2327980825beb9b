"""Training speed beside a plain fp32 loop; with --compare, trained GeM against trained AGeM."""

import argparse
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL.Image import Image

from agem.concurrency import ahead
from agem.extraction import hardware
from agem.extraction.extractor import Extractor, Runtime, to_pixels
from agem.images import views
from agem.images.shapes import Preprocessing
from agem.model.network import Network
from agem.model.pretrained import load_pretrained
from agem.model.spec import Architecture
from agem.training.data import Photos, Split, split
from agem.training.describers import ALTERED, PLAIN, View, render
from agem.training.losses import tuple_loss
from agem.training.recipe import Recipe
from agem.training.trainer import Trainer
from agem.training.validation import query_precisions
from benchmarks.common import machine, table, timed, with_interval

AGEM, GEM, LIGHT = (
    Architecture("resnet50"),
    Architecture("resnet50", "gem"),
    Architecture("resnet50", attention="light"),
)
_EVALUATED_AT = Preprocessing(512)
_PLAIN_TUPLES = 4


def trainer(architecture: Architecture, held: Split, recipe: Recipe) -> Trainer:
    return Trainer(load_pretrained(architecture, None), held, architecture.default_preprocessing(), recipe)


def plain_step(network: Network, optimiser: torch.optim.Optimizer, tuples: Sequence[Sequence[torch.Tensor]]) -> None:
    """As the reference toolbox does it: fp32, one photo at a time, a backward pass for each tuple."""
    optimiser.zero_grad()
    for photos in tuples:
        tuple_loss("contrastive", torch.cat([network(pixels) for pixels in photos])[None], 0.7).backward()
    optimiser.step()


def speed(held: Split) -> str:
    recipe, device = Recipe(), hardware.choose_device()
    head, full = (trainer(AGEM, held, replace(recipe, mode=mode)) for mode in ("head", "full"))
    with head.prepared():
        tuples = head.mine(1)
        head_epoch, _ = timed(lambda: head.train_epoch(1))
    full.step(tuples[-2:])
    full_step, _ = timed(lambda: full.step(tuples[: recipe.batch]))

    network = load_pretrained(AGEM, None).to(device)
    optimiser = torch.optim.Adam(network.parameters(), 1e-6)
    chosen = tuples[: recipe.batch : recipe.batch // _PLAIN_TUPLES]
    decoded = [
        [to_pixels(render(held.photos, view, full.fit, recipe)).contiguous().to(device) for view in row]
        for row in chosen
    ]
    plain_step(network, optimiser, decoded[:1])
    plain = timed(lambda: plain_step(network, optimiser, decoded))[0] / len(decoded)
    seconds = {
        "plain fp32 loop": plain,
        "full step": full_step / recipe.batch,
        "head-only epoch, mining included": head_epoch / len(tuples),
    }
    return table(
        ("Training", "s/tuple", "Speed-up"),
        [(name, f"{each:.3f}", f"{plain / each:.1f}x") for name, each in seconds.items()],
    )


def compare(held: Split, dataset: str, recipe: Recipe, full_epochs: int) -> str:
    from agem.evaluation import protocol, ranking  # these need more than a bare GPU host has
    from agem.evaluation.benchmark import open_benchmark

    benchmark, rows = open_benchmark(dataset), []

    def measure(network: Network) -> tuple[object, ...]:
        extractor = Extractor(network, _EVALUATED_AT, Runtime(bulk=True))

        def described(picture: Callable[..., Image], items: Sequence[object]) -> np.ndarray:
            return extractor.embed_all(ahead(picture, items, 4))

        def occluded(row: int) -> Image:
            return views.occlusion(benchmark.queries.picture(row, _EVALUATED_AT), random.Random(row))

        plain, altered = (
            described(
                lambda view: render(held.photos, view, _EVALUATED_AT, recipe),
                [View(photo, kind) for photo in held.validation.tolist()],
            )
            for kind in (PLAIN, ALTERED)
        )
        seconds, database = timed(
            lambda: described(partial(benchmark.database.picture, fit=_EVALUATED_AT), range(len(benchmark.database)))
        )
        queries = [
            described(picture, range(len(benchmark.queries)))
            for picture in (partial(benchmark.queries.picture, fit=_EVALUATED_AT), occluded)
        ]
        precisions = [query_precisions(held, each, plain) for each in (plain, altered)]
        precisions += [
            protocol.score(ranking.exact(each, database, "none", None), benchmark.judgements).per_query()
            for each in queries
        ]
        return *map(with_interval, precisions), f"{seconds / len(database):.3f}"

    rows.append(("untrained", *measure(load_pretrained(GEM, None))))
    for mode, epochs, architectures in (
        ("head", recipe.epochs, (GEM, AGEM, LIGHT)),
        ("full", full_epochs, (GEM, AGEM)),
    ):
        for architecture in architectures:
            training = trainer(architecture, held, replace(recipe, mode=mode, epochs=epochs, patience=epochs))
            training.run()
            name = {GEM: "GeM", AGEM: "AGeM", LIGHT: "AGeM, light"}[architecture]
            rows.append((f"{name}, {mode}, {epochs} epochs", *measure(training.network)))
    return table(
        ("Model", "Validation", "Cropped and occluded", f"{benchmark.name}, Medium", "Occluded", "s/photo"), rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="one subfolder for each label")
    parser.add_argument("--compare", metavar="BENCHMARK")
    parser.add_argument("--size", type=int, default=256, help="to train at, in the comparison")
    options = parser.parse_args()
    files = sorted(options.photos.glob("*/*.jpg"))
    names = [str(file.relative_to(options.photos)) for file in files]
    held = split(
        Photos(names, lambda name: (options.photos / name).read_bytes(), [file.parent.name for file in files]), 0.25, 0
    )
    print(machine())
    print(compare(held, options.compare, Recipe(size=options.size, epochs=6), 2) if options.compare else speed(held))


if __name__ == "__main__":
    main()
