"""What each of GCE's errors means.

A refused call gives a reason in camelCase; a failed operation gives codes in upper case.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import requests
from google.api_core.exceptions import GoogleAPICallError
from google.auth.exceptions import GoogleAuthError, TransportError
from urllib3.exceptions import NewConnectionError

from ray_fallback_provider.backends.errors import Action, Cause, CloudError, Refusal, Scope, Verdict

STOCKOUT = Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.STOCKOUT, fewer_may_fit=True)
PREEMPTED = Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.INTERRUPTION)
TIME_LIMIT = Verdict(Action.MOVE_ON, Scope.NOTHING, Cause.INTERRUPTION)
UNKNOWN = Verdict(Action.SETTLE, Scope.ZONE, seconds=60)
SPENT = Verdict(Action.NEW_TOKEN)
BAD_CONFIG = Verdict(Action.MOVE_ON, Scope.NODE_CONFIG, Cause.CONFIG, 600)
NO_CREDENTIALS = Verdict(Action.NOT_SENT, Scope.REGION, Cause.CONFIG, 60)
_QUOTA = Verdict(Action.MOVE_ON, Scope.QUOTA_GROUP, Cause.QUOTA, 600, fewer_may_fit=True)
_NOT_SOLD = Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.NOT_SOLD, 3600)
_BAD_PLACE = Verdict(Action.MOVE_ON, Scope.OFFERING, Cause.CONFIG, 600)
_FORBIDDEN = Verdict(Action.NOT_SENT, Scope.NODE_CONFIG, Cause.CONFIG, 300)
_THROTTLED = Verdict(Action.WAIT, Scope.REGION, seconds=30)
_UNREACHABLE = Verdict(Action.NOT_SENT, Scope.REGION, seconds=30)
_HICCUP = Verdict(Action.MOVE_ON, Scope.OFFERING, seconds=60)

SUMMARY = "VM_MIN_COUNT_NOT_REACHED"
NAME_TAKEN = ("alreadyExists", "RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS")
NOT_FOUND = "notFound"
STALE_FINGERPRINT = ("conditionNotMet", "CONDITION_NOT_MET")

_BAD_VALUE = "invalid|badRequest|notFound|INVALID_.*|(RESOURCE_)?NOT_FOUND|conditionNotMet|CONDITION_NOT_MET"
_QUOTA_CODES = "quotaExceeded|QUOTA_EXCEEDED"

# The code, words that the message must hold, and the meaning. The first match wins. Words are
# needed only where GCE gives one code to unlike things.
_TABLE: tuple[tuple[str, str, Verdict], ...] = (
    ("(ZONE_)?RESOURCE_POOL_EXHAUSTED.*|insufficientCapacity", "", STOCKOUT),
    (_QUOTA_CODES, "GPUS.ALL.REGIONS", replace(_QUOTA, scope=Scope.PROJECT_GPUS)),
    (_QUOTA_CODES, "", _QUOTA),
    (".*IP_SPACE_EXHAUSTED.*", "", Verdict(Action.MOVE_ON, Scope.SUBNET, Cause.QUOTA, fewer_may_fit=True)),
    ("(user)?[rR]ateLimitExceeded|RATE_LIMIT_EXCEEDED|429", "", _THROTTLED),
    ("RESOURCE_OPERATION_RATE_EXCEEDED|resourceNotReady|RESOURCE_NOT_READY", "", _THROTTLED),
    ("UNSUPPORTED_OPERATION", "preempted", STOCKOUT),
    (".*", "reservation.* not have (available|sufficient)", STOCKOUT),
    (_BAD_VALUE, "(machine|accelerator|disk) ?type.*(does not exist|not found)", _NOT_SOLD),
    (_BAD_VALUE, "reservation", _BAD_PLACE),
    (_BAD_VALUE, "", BAD_CONFIG),
    ("SERVICE_ACCOUNT_ACCESS_DENIED|EXTERNAL_RESOURCE_NOT_FOUND|PERMISSIONS_ERROR", "", BAD_CONFIG),
    ("UNSUPPORTED_OPERATION", "", _BAD_PLACE),
    ("authError|401|accessNotConfigured", "", NO_CREDENTIALS),
    ("forbidden|insufficientPermissions|403", "", _FORBIDDEN),
    ("|".join(NAME_TAKEN), "", SPENT),
    (r"backendError|internalError|INTERNAL_ERROR|408|499|5\d\d", "", UNKNOWN),
    (r"4\d\d", "", BAD_CONFIG),
    (SUMMARY, "", STOCKOUT),
)

_SERVICE_ACCOUNT_HELP = (
    " Create that service account and get the role iam.serviceAccountUser on it, or name another under"
    " `serviceAccounts` in node_config. docs/gce.md has the commands."
)
CREDENTIALS_HELP = (
    "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS or"
    " provider.gcp_credentials."
)


def error(verdict: Verdict, code: str, message: str) -> CloudError:
    return CloudError(Refusal(verdict, code, message))


def of_exception(exception: Exception) -> Refusal:
    """For what Google's client raises. Only the API's own words are passed on: others may hold a secret."""
    if isinstance(exception, GoogleAPICallError):
        status = str(int(exception.code or 500))
        reasons = [item.get("reason") for item in exception.errors if isinstance(item, dict)]
        code = NOT_FOUND if status == "404" else next(filter(None, reasons), status)
        message = re.sub(r"^[A-Z]+ http\S+: ", "", exception.message)
        return _refusal(_look_up(code, message) or _look_up(status, message) or UNKNOWN, code, message)
    name = type(exception).__name__
    if isinstance(exception, TransportError) or getattr(exception, "retryable", False):
        return Refusal(_UNREACHABLE, name, "Google's sign-in service did not answer")
    if isinstance(exception, GoogleAuthError):
        return Refusal(NO_CREDENTIALS, name, f"Google credentials are missing or expired. {CREDENTIALS_HELP}")
    reason = getattr(exception.args[0], "reason", None) if exception.args else None
    if isinstance(exception, requests.ConnectTimeout) or isinstance(reason, NewConnectionError):
        return Refusal(_UNREACHABLE, name, "Compute Engine could not be reached")
    return Refusal(UNKNOWN, name, "Compute Engine gave no readable answer")


def of_operations(operations: Iterable[Any]) -> Refusal | None:
    """Why finished operations failed, if any did."""
    found = [item for operation in operations for item in operation.error.errors]
    if not found:
        return None
    item = min(found, key=lambda item: (item.code == SUMMARY, item.code in NAME_TAKEN))
    quotas = [detail.quota_info.limit_name for detail in item.error_details]
    verdict = _look_up(item.code, " ".join([item.message, *quotas])) or _HICCUP
    # The same request would only fetch the same failed operation.
    if verdict.action in (Action.WAIT, Action.SETTLE):
        verdict = _HICCUP
    elif verdict.action is Action.NOT_SENT:
        verdict = replace(verdict, action=Action.MOVE_ON)
    return _refusal(verdict, item.code, item.message)


def unsettled(cause: CloudError) -> CloudError:
    """Once a launch has been accepted, a failure to ask about it says nothing about its outcome."""
    return CloudError(replace(cause.refusal, verdict=UNKNOWN))


def _look_up(code: str, message: str) -> Verdict | None:
    rows = (row for row in _TABLE if re.fullmatch(row[0], code) and re.search(row[1], message, re.I))
    return next((verdict for _, _, verdict in rows), None)


def _refusal(verdict: Verdict, code: str, message: str) -> Refusal:
    # GCE quotes a value that it rejects, and metadata is where people keep secrets.
    message = re.sub(r"(?s)(field '[^']*(?:metadata|[kK]ey)[^']*'): '.*'", r"\1", message)[:500]
    about_account = verdict.cause is Cause.CONFIG and re.search("service ?account", message, re.I)
    return Refusal(verdict, code, message + (_SERVICE_ACCOUNT_HELP if about_account else ""))
