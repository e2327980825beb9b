"""Train: resolve the model, train it if its data or recipe changed, and keep the better one."""

from dataclasses import asdict
from functools import partial

from agem.config.loading import Choices
from agem.encoders import registry, training
from agem.encoders.loading import encoder_for
from agem.hashing import fingerprint
from agem.images.shapes import LOADER_VERSION
from agem.report.record import Adoption, RunRecord
from agem.sources.source import lowest_paths
from agem.store import catalogue, snapshots
from agem.store.files import Store
from agem.store.manifest import Encoder, Model, Record
from agem.tasks.ingest import Changes
from agem.tasks.run import Run, stage, uncached_task

_CALIBRATION_CANDIDATES = 200


class Chosen(Record):
    encoder: Encoder
    request: str


@stage("train")
def train(run: Run, changes: Changes) -> Chosen:
    store, config, live, current = run.store, run.config, run.live, run.base.encoder
    if live and current and run.pinned:
        return Chosen(encoder=current, request=live.model_request)
    data = training.open_data(config.train, run.source) if config.train.data else None
    request = fingerprint(
        registry.request(store, config.model),
        config.extract.model_dump(include={"size", "scales", "step"}),
        config.extract.precision == "int8",
        LOADER_VERSION,
        data and (asdict(config.train), data.state),
    )
    if live and live.model_request == request and not (data and run.options.retrain):
        if current:
            return Chosen(encoder=current, request=request)
        if live.encoder.model.trained_here and live.encoder.model.weights.path in run.base.lost:
            raise registry.lost_model(live.encoder.model)

    base = registry.resolve(store, config.model)
    if data is None:
        return Chosen(encoder=_encoder(run, changes, base), request=request)
    run.record.training = result = training.train(
        store, base, data, config, again=run.options.retrain and not run.record.training
    )
    challenger, holder = _encoder(run, changes, result.model), current or _encoder(run, changes, base)
    if challenger.model == holder.model:
        return Chosen(encoder=challenger, request=request)
    before, after = (training.validation_map(store, encoder, data, config) for encoder in (holder, challenger))
    run.record.adoption = Adoption(before=before, after=after, adopted=after > before)
    return Chosen(encoder=challenger if after > before else holder, request=request)


@uncached_task("train")
def train_alone(store: Store, choices: Choices, record: RunRecord) -> None:
    with record.timing("train"):
        live = next(snapshots.readable(store), None)
        config = choices.resolve(live.config if live else None)
        record.config = config.model_dump(mode="json")
        data = training.open_data(config.train)
        record.training = training.train(store, registry.resolve(store, config.model), data, config)
        record.verdict = "trained"


def _encoder(run: Run, changes: Changes, model: Model) -> Encoder:
    paths = []
    if run.config.extract.precision == "int8":
        known = catalogue.photos(run.store, run.base.catalogue, ["path"])["path"]
        paths = lowest_paths(
            known.append(run.store.table(changes.fresh)["path"]) if changes.fresh else known, _CALIBRATION_CANDIDATES
        )
    return encoder_for(run.store, model, run.config.extract, (partial(run.source.read, path) for path in paths))
