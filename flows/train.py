"""The flow `agem-train`: training alone. It registers a model, and leaves the live snapshot as it is."""

from prefect import flow

from agem.config.loading import Choices
from agem.flows.recording import recorded
from agem.folder import locate
from agem.report.record import RunRecord
from agem.store.files import Store
from agem.tasks.train import train_alone


@flow(name="agem-train", persist_result=False)
def agem_train(
    dataset: str, store: str, preset: str | None = None, config: str | None = None, overrides: list[str] | None = None
) -> RunRecord:
    """Train on `dataset`, and register the result in `store`."""
    opened = Store(store)
    with recorded(opened, locate(dataset)) as record:
        train_alone(opened, Choices.typed(preset, config, [*(overrides or []), f"train.data={record.source}"]), record)
        return record
