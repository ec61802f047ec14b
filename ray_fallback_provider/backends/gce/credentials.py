"""Who we are to Google. No error from here repeats a part of the credentials."""

import json
from collections.abc import Mapping
from typing import Any

import google.auth
from google.auth.exceptions import GoogleAuthError
from google.oauth2 import credentials as tokens
from google.oauth2 import service_account

from ray_fallback_provider.backends.secrets import revealed
from ray_fallback_provider.config.errors import ConfigError

SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_PATH = ("provider", "gcp_credentials")


def stated_credentials(setting: Mapping[str, Any] | None) -> Any | None:
    """`provider.gcp_credentials`, as stock Ray reads it. Makes no call."""
    if setting is None:
        return None
    kind, secret = setting.get("type"), revealed(setting).get("credentials")
    if kind not in ("service_account", "credentials_token"):
        raise ConfigError.at(
            (*_PATH, "type"), "this is no kind of credentials", "Write service_account or credentials_token."
        )
    if kind == "credentials_token":
        if not isinstance(secret, str) or len(secret.split()) != 1 or not secret.isascii():
            raise ConfigError.at((*_PATH, "credentials"), "this is no token", "Give an OAuth access token.")
        return tokens.Credentials(secret.strip())
    try:
        key = json.loads(secret) if isinstance(secret, str) else secret
        return service_account.Credentials.from_service_account_info(key, scopes=[SCOPE])
    except (ValueError, TypeError, AttributeError, GoogleAuthError):
        raise ConfigError.at(
            (*_PATH, "credentials"),
            "this is not a service account's key",
            "Give the whole text of its JSON key file.",
        ) from None


def default_credentials() -> Any:
    return google.auth.default(scopes=[SCOPE])[0]
