"""Arrival events: the trigger that they fire, and how a run learns what they announced."""

import time
from datetime import UTC, datetime, timedelta

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.events import DeploymentEventTrigger, emit_event
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelled

from agem.report import history
from agem.store.files import Store
from agem.tasks.report import resource_id

EVENT = "agem.arrival"
_CLOCK_SKEW = timedelta(minutes=1)
_MOST_PAGES = 200
# The server saves events in batches, so the last ones of a window take this long to show.
_PERSISTING_SECONDS = 6


def announce(name: str) -> None:
    emit_event(event=EVENT, resource={"prefect.resource.id": resource_id(name)})


def trigger(name: str, seconds: int) -> DeploymentEventTrigger:
    """One run for each window, at its end: a burst makes one run, and a trickle cannot put it off."""
    window = timedelta(seconds=seconds)
    return DeploymentEventTrigger(
        name=f"agem-arrivals-{name}",
        expect={EVENT},
        match={"prefect.resource.id": resource_id(name)},
        within=window,
        schedule_after=window,
        parameters={"arrivals": True},
    )


def announced_keys(store: Store) -> list[str] | None:
    """The keys of every event since the last good run began, or None if the source must be listed.

    The trigger passes on only the event that opened its window, so the others are read from the server.
    """
    with get_client(sync_client=True) as client:
        _absorb_waiting_runs(client)
        last = history.last_success(store)
        if last is None or _keys_since(client, last.started) is None:
            return None
        time.sleep(_PERSISTING_SECONDS)
        return _keys_since(client, last.started)


def _keys_since(client: SyncPrefectClient, started: datetime) -> list[str] | None:
    wanted = {
        "occurred": {"since": (started - _CLOCK_SKEW).isoformat()},
        "event": {"name": [EVENT]},
        "resource": {"id": [resource_id(deployment.name or "manual")]},
    }
    page, keys = client.request("POST", "/events/filter", json={"filter": wanted}).json(), set[str]()
    for _ in range(_MOST_PAGES):
        for event in page["events"]:
            if isinstance(announced := event["payload"].get("keys"), list):
                keys.update(map(str, announced))
            elif datetime.fromisoformat(event["received"]) >= started:  # an earlier one has had its listing
                return None
        if not page["next_page"]:
            return sorted(keys) or None
        page = client.request("GET", "/events/filter/next", params=dict(httpx.URL(page["next_page"]).params)).json()
    return None


def _absorb_waiting_runs(client: SyncPrefectClient) -> None:
    """This run is about to see all that the overdue ones were queued for, so a trickle builds no backlog."""
    if deployment.id is None:
        return
    overdue = FlowRunFilter.model_validate({
        "deployment_id": {"any_": [deployment.id]},
        "state": {"type": {"any_": ["SCHEDULED"]}},
        "expected_start_time": {"before_": datetime.now(UTC)},
    })  # fmt: skip
    for waiting in client.read_flow_runs(flow_run_filter=overdue):
        if waiting.parameters.get("arrivals") and waiting.created_by and waiting.created_by.type == "AUTOMATION":
            client.set_flow_run_state(
                waiting.id, Cancelled(name="Merged", message=f"Covered by {flow_run.name}"), force=True
            )
