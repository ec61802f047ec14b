"""`insert` and `bulkInsert`, against the ledger's capacity and faults."""

import math
import re
from collections.abc import Sequence

from ray_fallback_provider.backends.gce import labels
from ray_fallback_provider.backends.gce.names import Vm, last_part
from ray_fallback_provider.sandbox.gce import rules
from ray_fallback_provider.sandbox.gce.operations import Operation, Operations
from ray_fallback_provider.sandbox.gce.project import Project
from ray_fallback_provider.sandbox.gce.vms import Record, Vms, exhausted
from ray_fallback_provider.sandbox.gce.wire import ApiError, Json, Request, invalid, unavailable
from ray_fallback_provider.sandbox.ledger import Call, Ledger, Machine, Where

# A scenario's `error` in camelCase refuses the call itself, with this status. Any other fails its operation.
_STATUS = {"insufficientCapacity": 503, "quotaExceeded": 403, "rateLimitExceeded": 403, "forbidden": 403}


def where_of(request: Request) -> Where:
    vm = request.body.get("instanceProperties", request.body)
    market = "spot" if rules.is_spot(vm) else "reserved" if rules.reservation_of(vm) else "on-demand"
    return Where("gcp", request.region, request.zone, last_part(vm.get("machineType", "")), market)


class Inserts:
    def __init__(self, ledger: Ledger, project: Project, operations: Operations, vms: Vms) -> None:
        self._ledger = ledger
        self._project = project
        self._operations = operations
        self._vms = vms

    def insert(self, request: Request) -> Json:
        return self._launch(request, request.body, [request.body.get("name", "")], 1, bulk=False)

    def bulk_insert(self, request: Request) -> Json:
        body = request.body
        count, names = int(body.get("count", 0)), list(body.get("perInstanceProperties", ()))
        least = int(body.get("minCount", count))
        if not 1 <= least <= count <= 5000:
            raise invalid("resource.count", count, "It must be at least minCount, and from 1 to 5000.")
        if len(names) != count:
            raise invalid("resource.perInstanceProperties", len(names), "There must be a name for each VM.")
        return self._launch(request, body.get("instanceProperties", {}), names, least, bulk=True)

    def _launch(self, request: Request, vm: Json, names: Sequence[str], least: int, bulk: bool) -> Json:
        where, ledger = where_of(request), self._ledger
        ledger.launch_calls.append(Call(where, least, len(names), request.body))
        if ledger.fault("throttle", where):
            raise ApiError(403, "rateLimitExceeded", "Rate Limit Exceeded")
        if ledger.fault("server_error", where):
            raise unavailable()
        operation = self._operations.repeated(request)
        if operation is None:
            for name in names:
                rules.check_name(name)
            rules.check_vm(self._project, request, vm, bulk)
            operation = self._create(request, vm, names, least, bulk)
        if not operation.errors and ledger.fault("lost_reply", where):
            raise unavailable()
        return operation.running()

    def _create(self, request: Request, vm: Json, names: Sequence[str], least: int, bulk: bool) -> Operation:
        taken = {r.resource["name"] for r in self._vms.records.values() if r.scope == request.scope}
        if not bulk and names[0] in taken:
            raise ApiError(409, "alreadyExists", f"The resource '{names[0]}' already exists")
        free = [name for name in names if name not in taken]
        room, error = self._room(request, vm, len(free))
        if room < least <= len(free) and error["code"][0].islower():
            raise ApiError(_STATUS.get(error["code"], 400), error["code"], error["message"])
        made = free[:room] if room >= least else []
        failures = dict.fromkeys(free[room:], error) | {
            name: {"code": "RESOURCE_ALREADY_EXISTS", "message": f"The resource '{name}' already exists"}
            for name in names
            if name in taken
        }
        add, request_id = self._operations.add, request.query.get("requestId", "")
        group = {}
        if bulk:
            summary = {
                "code": "VM_MIN_COUNT_NOT_REACHED",
                "message": f"Fewer than {least} VMs could be made.",
            }
            errors = [] if made else [summary, next(iter(failures.values()))]
            operation = add(request.scope, "bulkInsert", f"projects/{request.project}", errors, request_id)
            group = {"operationGroupId": f"group-{operation.fields['name']}"}
            operation.fields |= group
        for name in (*made, *failures):
            errors = [failures[name]] if name in failures else []
            target = f"{request.scope}/instances/{name}"
            birth = add(request.scope, "insert", target, errors, "" if bulk else request_id, **group)
            if not errors:
                self._add(request, vm, name, birth, bulk)
        return operation if bulk else birth

    def _room(self, request: Request, vm: Json, wanted: int) -> tuple[int, Json]:
        """How many of them can be made, and the error for the others."""
        for account in vm.get("serviceAccounts", ()):
            if account.get("email") in self._project.missing:
                said = f"The user does not have access to service account '{account['email']}'."
                return 0, {"code": "SERVICE_ACCOUNT_ACCESS_DENIED", "message": said}
        reservation = rules.reservation_of(vm)
        known = {(held.id, held.zone) for held in self._ledger.scenario.reservations}
        if reservation and (reservation, request.zone) not in known:
            raise invalid(
                "resource.reservationAffinity", reservation, "The specified reservation does not exist."
            )
        room, code = self._ledger.room(where_of(request), reservation)
        return wanted if room is None else min(room, wanted), _error(code, request)

    def _add(self, request: Request, vm: Json, name: str, birth: Operation, bulk: bool) -> None:
        machine_id = Vm(request.project, request.zone, name).id
        tags = labels.decode(vm.get("labels", {}))
        machine = self._ledger.add(Machine(machine_id, where_of(request), tags, rules.reservation_of(vm)))
        resource = {"labels": {}, **vm, "name": name, "id": str(1000 + len(self._ledger.machines))}
        self._vms.records[machine_id] = Record(machine, request.scope, resource, birth)
        if machine.state == "pending" and bulk:
            birth.done_at = math.inf  # until it dies


def _error(code: str | None, request: Request) -> Json:
    """An EC2 code in a rule that matches GCE too stands for GCE's nearest one."""
    if code is None or re.fullmatch(r"[A-Z][a-z]\w*Capacity", code):
        return exhausted(request.zone)
    if "POOL_EXHAUSTED" in code:
        return exhausted(request.zone, code)
    if re.fullmatch(r"\w*_?(GPUS|CPUS)\w*|QUOTA_EXCEEDED|[A-Z][a-z]\w*(Limit|Count)Exceeded", code):
        metric = code if "PUS" in code else "CPUS"
        return {"code": "QUOTA_EXCEEDED", "message": f"Quota '{metric}' exceeded in {request.region}."}
    return {"code": code, "message": "The scenario refuses this request."}
