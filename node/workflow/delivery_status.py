"""Whether a study's result has reached its destinations, and why not."""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from node.config.loader import Config
from node.store.database import Store
from node.store.outbox import Delivery, list_deliveries
from node.store.status import NodeStatus
from node.store.studies import StudyRow

UNCONFIGURED_REASON = "The node's configuration no longer sends results to this destination."


class DeliveryStatus(NamedTuple):
    state: Literal["sending", "undelivered"]
    # One line for each destination that has a problem.
    problems: list[str]


def get_destination_names(config: Config) -> set[str]:
    return {
        *(peer.name for peer in config.peers if peer.send_results),
        *(server.name for server in config.dicomweb if server.send_results),
        *(ris.name for ris in config.ris),
    }


def get_delivery_problem(delivery: Delivery, destination_names: Collection[str]) -> str:
    """Return why `delivery` has not been made, or "" if it has or nothing prevents it."""
    if delivery.state == "pending" and delivery.destination not in destination_names:
        return UNCONFIGURED_REASON
    return "" if delivery.state == "delivered" else delivery.error


def explain_unconfigured_queues(status: NodeStatus, config: Config) -> NodeStatus:
    names = get_destination_names(config)
    queues = [
        queue if queue.destination in names else queue._replace(error=UNCONFIGURED_REASON)
        for queue in status.outbox
    ]
    return status._replace(outbox=queues)


def get_delivery_statuses(
    store: Store, config: Config, studies: Iterable[StudyRow]
) -> dict[str, DeliveryStatus]:
    """Return by UID the status of each of `studies` whose result is not fully delivered."""
    destination_names, statuses = get_destination_names(config), {}
    for study in studies:
        deliveries = list_deliveries(store, study.study_uid)
        latest = {(row.destination, row.kind): row for row in deliveries}.values()
        abandoned = [
            row for row in latest if row.state == "dropped" and row.version == study.version
        ]
        pending = [row for row in deliveries if row.state == "pending"]
        problems = {row.destination: "The delivery was abandoned." for row in abandoned} | {
            row.destination: problem
            for row in pending
            if (problem := get_delivery_problem(row, destination_names))
        }
        if pending or problems:
            statuses[study.study_uid] = DeliveryStatus(
                "undelivered" if problems else "sending",
                [f"{name}: {problem}" for name, problem in problems.items()],
            )
    return statuses
