"""Creates a benchmark's children, and deletes those that it no longer needs."""

import re
from datetime import datetime

from latbench.kube.api import Api, ApiError, Object
from latbench.kube.status import BenchmarkStatus, TrialStatus
from latbench.redaction import masked_log
from latbench_operator.manifests.archive_access import CLAIM
from latbench_operator.manifests.platforms import adapted, needs_account_pull_secret
from latbench_operator.names import (
    COMPONENT,
    OF_ALL_TRIALS,
    RUN,
    TARGET,
    TUNING_TRIAL,
    label,
    name_of,
    owning_target,
    pass_number,
    run_id,
)
from latbench_operator.pods.state import may_run, node_silent_since
from latbench_operator.state_machine.phases import keeps_child
from latbench_operator.waits import Failure, Reason, Wait

_MAX_WEBHOOK_OUTAGE_S = 5 * 60


def refusal(status: int, message: str) -> Wait | Failure:
    """Whether a request that the API server refused with this HTTP status is worth trying again."""
    if "exceeded quota" in message:
        return Wait(Reason.QUOTA_EXCEEDED, message, lacks_capacity=True, polled=True)
    if status == 403 and re.search(r"cannot \w+ resource|attempting to grant", message):
        return Wait(Reason.FORBIDDEN, f"{message}; restore the operator's permissions", polled=True)
    if status == 403:
        return Wait(Reason.REFUSED, message, polled=True)
    if status >= 500:  # An admission webhook that is down gives a 500, and may come back.
        return Wait(Reason.REFUSED, message, _MAX_WEBHOOK_OUTAGE_S, polled=True)
    return Failure(Reason.REFUSED, message)


def _lacks_pull_secret(api: Api, body: Object) -> bool:
    """OpenShift gives a new ServiceAccount its secret a moment later. A pod that was created before never gets it."""
    if not needs_account_pull_secret(body):
        return False
    metadata = {"generateName": name_of(body), "namespace": body["metadata"]["namespace"]}
    admitted = api.dry_run(body | {"metadata": metadata})
    return not admitted["spec"].get("imagePullSecrets")


def refusal_of_child(body: Object, error: ApiError) -> Wait | Failure:
    why = str(error)
    for container in body.get("spec", {}).get("containers", []):  # A refusal may quote variables and arguments.
        why = masked_log(why, container)
    return refusal(error.status, f"cannot create {body['kind']} {name_of(body)}: {why}")


def create_child(api: Api, body: Object) -> Wait | Failure | None:
    """Returns why the API server refused it, if it did."""
    try:
        if _lacks_pull_secret(api, body):
            message = f"{name_of(body)}'s account has no secret for OpenShift's registry; set image.pullSecrets"
            return Wait(Reason.IMAGE_PULL_FAILED, message, polled=True)
        api.create(body)
    except ApiError as error:
        if error.is_outage:
            raise
        if other_body := adapted(body, str(error)):
            return create_child(api, other_body)
        return refusal_of_child(body, error)
    return None


def _is_result_wanted(part: Object, benchmark: Object | None, status: BenchmarkStatus) -> bool:
    """A result that the benchmark does not own was kept on purpose, or is the garbage collector's to remove."""
    owners = [owner["uid"] for owner in part["metadata"].get("ownerReferences", [])]
    if not benchmark or benchmark["metadata"]["uid"] not in owners:
        return True
    if label(part, RUN) != run_id(benchmark):
        return False
    return not status.result_config_maps or name_of(part) in status.result_config_maps


def _outlasts_its_trial(component: str, number: int, current: TrialStatus) -> bool:
    """The tuner needs its latest log, and the measurements of each trial that may win."""
    if component == "tuning":
        return number == current.number - 1
    return component == "measurements" and number in current.confirmations


def _is_wanted(child: Object, benchmark: Object | None, status: BenchmarkStatus) -> bool:
    component = label(child, COMPONENT)
    if component == "result":
        return _is_result_wanted(child, benchmark, status)
    if not benchmark or label(child, RUN) != run_id(benchmark):
        return False
    if status.finished_at:
        # Where the result could not be stored, the measurements are all that is left of the run.
        return component in ("measurements", "tuning") and not status.result_config_maps
    target = next((target for target in status.targets if target.name == label(child, TARGET)), None)
    if target and target.repeat and component in ("measurements", "tuning"):
        return True
    if target and target.repeat and component not in OF_ALL_TRIALS and pass_number(child) != target.pass_number:
        return False
    number = label(child, TUNING_TRIAL)
    if target and target.trial and number.isdecimal() and int(number) != target.pass_number:
        return _outlasts_its_trial(component, int(number), target.trial)
    # The archiver belongs to no target, and runs when all are Done.
    return keeps_child(target.phase if target else "Done", component)


def _is_lock(child: Object) -> bool:
    return label(child, COMPONENT) == "ticket"


def _ties_archive_to_lost_node(child: Object, now: datetime) -> bool:
    """Such a pod stays until its node comes back, and until then no archiver of its claim would find a node."""
    is_leaving = label(child, CLAIM) and "deletionTimestamp" in child["metadata"]
    return bool(is_leaving and node_silent_since(child) and not may_run(child, now))


def clean_up(
    api: Api, children: list[Object], benchmark: Object | None, status: BenchmarkStatus, now: datetime
) -> bool:
    """Deletes what earlier runs left, and what each target's phase does not keep. Returns whether none is left.

    A lock is kept until its workers have stopped, so that two loads never overlap.
    """
    workers = [child for child in children if child["kind"] == "Pod" and label(child, COMPONENT) == "worker"]
    still_sending = {owning_target(pod) for pod in workers if may_run(pod, now)}
    is_complete = True
    # Locks go last, since their deletion wakes the targets that wait.
    for child in sorted(children, key=_is_lock):
        if _ties_archive_to_lost_node(child, now):
            api.delete(child, force=True)
        if _is_wanted(child, benchmark, status) or "deletionTimestamp" in child["metadata"]:
            continue
        if _is_lock(child) and owning_target(child) in still_sending:
            is_complete = False
        else:
            api.delete(child)
    return is_complete
