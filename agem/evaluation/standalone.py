"""`agem evaluate`: scoring rankings, a snapshot or a model, outside any run."""

import io
import re
from functools import partial

import numpy as np

from agem.config.loading import Choices, preset_names
from agem.config.schema import Config
from agem.encoders import registry
from agem.encoders.cached import Describer
from agem.encoders.loading import encoder_for
from agem.errors import UsageError
from agem.evaluation import protocol, whitening
from agem.evaluation.audit import overlap_notes
from agem.evaluation.benchmark import Benchmark, open_benchmark, read_ground_truth
from agem.evaluation.results import BenchmarkResult
from agem.evaluation.scoring import Trial
from agem.folder import locate, read_file
from agem.store import leases, snapshots
from agem.store.files import Store, cache_folder
from agem.store.manifest import Descriptors, Encoder, Snapshot
from agem.whitening.projection import Projection


def score_rankings(dataset: str, file: str) -> BenchmarkResult:
    if truth := read_ground_truth(dataset):
        name, queries, photos, judgements = truth.name, truth.queries, len(truth.database), truth.judgements
    else:
        labelled = open_benchmark(dataset)
        name, queries, photos, judgements = (
            labelled.name,
            labelled.queries.files["path"].to_list(),
            len(labelled.database),
            labelled.judgements,
        )
    try:
        ranks = np.lib.format.read_array(io.BytesIO(read_file(file)), allow_pickle=False)
    except ValueError:
        raise UsageError(f"{locate(file)} is not a .npy array of numbers") from None
    positions = protocol.positions_from_ranks(ranks, len(queries), photos)
    notes = ["The rankings stop short of the whole database. Photos that they leave out count as never found."]
    return BenchmarkResult(
        name=name, state="", queries=queries, photos=photos, missing=0, rerank="none",
        exact=protocol.score(positions, judgements), notes=notes if np.isinf(positions).any() else [],
    )  # fmt: skip


def score_encoder(dataset: str, store_url: str | None, model: str | None, choices: Choices) -> BenchmarkResult:
    """The live snapshot, unless the choices describe other descriptors. Without a store, the cache serves as one."""
    store = Store(store_url or str(cache_folder() / "evaluations"))
    live = (
        snapshots.live(store)
        if store_url and (snapshots.numbers(store) or not (model or choices != Choices()))
        else None
    )
    config = _with_model(choices, model).resolve(live.config if live else None)
    if locate(dataset) in (config.whiten.validation, config.whiten.data if config.whiten.method == "learned" else None):
        raise UsageError("the whitening would be chosen on the benchmark's own labels, so its score would mean nothing")
    benchmark = open_benchmark(dataset, config.evaluate.partial)
    snapshot = live if live and not model and _same_descriptors(config, Choices().resolve(live.config)) else None
    if config.evaluate.distractors == "collection" and not snapshot:
        raise UsageError(
            "a collection can be the distractors only for its own snapshot: give --store and no other model"
        )
    with leases.hold(store, "job"):
        return _score(store, config, benchmark, snapshot)


def _score(store: Store, config: Config, benchmark: Benchmark, snapshot: Snapshot | None) -> BenchmarkResult:
    encoder = snapshot.encoder if snapshot else _encoder(store, config, benchmark)
    describer = Describer(store, encoder, config.extract, snapshot.descriptors if snapshot else Descriptors())
    trial = Trial(describer, benchmark, config.evaluate.partial)
    if snapshot:
        projection, text = Projection.read(store, snapshot.whitening), snapshot.whitening.description
    else:
        sample = trial.database[:: 1 + (len(trial.database) - 1) // config.whiten.sample]
        projection, text = whitening.fit(
            trial.describer, config.whiten, sample, "this benchmark's database, without its labels"
        )
    distractors = trial.distractors(config.evaluate.distractors, snapshot)
    result, _ = trial.result(projection, config.search.rerank, snapshot.index if snapshot else None, distractors)
    return result.model_copy(
        update={"notes": [f"Whitening: {text}.", *(overlap_notes(store, snapshot, trial) if snapshot else [])]}
    )


def _encoder(store: Store, config: Config, benchmark: Benchmark) -> Encoder:
    rows = np.random.default_rng(0).permutation(len(benchmark.database)).tolist()
    readers = (partial(benchmark.database.read, row) for row in rows)
    return encoder_for(store, registry.resolve(store, config.model), config.extract, readers)


def _same_descriptors(config: Config, stored: Config) -> bool:
    def described(each: Config) -> object:
        return (
            each.model,
            each.whiten,
            each.extract.size,
            each.extract.scales,
            each.extract.step,
            each.extract.precision == "int8",
        )

    return described(config) == described(stored)


def _with_model(choices: Choices, model: str | None) -> Choices:
    """MODEL is a preset's name, a registered model's id, or weights."""
    if model is None:
        return choices
    if model in preset_names():
        return choices.model_copy(update={"preset": model})
    key = "registered" if re.fullmatch(r"[0-9a-f]{6,32}", model) else "weights"
    named = re.fullmatch(r"timm/(\w+)\.[\w.]+", model)
    overrides = [*([f"model.backbone={named[1]}"] if named else []), f"model.{key}={model}"]
    return Choices.typed(choices.preset, choices.file, [*overrides, *choices.overrides])
