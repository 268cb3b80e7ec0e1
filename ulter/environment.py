"""The process's surroundings: no tool calls home, and no credential leaves in a message."""

import os
import re
import warnings
from pathlib import Path
from urllib.parse import unquote

QUIET_DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_UV_AUTO_DETECT": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # The flow retries whole steps, so the client need not spend four minutes on each call.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "DVC_NO_ANALYTICS": "1",
    "ITERATIVE_DO_NOT_TRACK": "1",
    "DVC_STUDIO_OFFLINE": "true",
    "GX_ANALYTICS_ENABLED": "false",
}
SECRET_NAME = re.compile(
    r"PASSWORD|TOKEN|SECRET|API_KEY|ACCESS_KEY|AUTH_STRING|CONNECTION_STRING|_PWD$"
)
SHORTEST_SECRET = 6  # removing a shorter one wherever it occurs would garble the message
# A password may hold / and @, so it runs to the last @. Digits and then / are a port and a path instead.
CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s:@]*:(?!\d+/)\S*|[^/\s]*)@")
QUERY_SECRET = re.compile(
    r"(?i)([?&][\w-]*(?:token|key|secret|sig|signature|credential)=)[^&\s'\"]+"
)
# As ODBC, libpq and Azure write one: bare, in braces or quotes, or percent-encoded within an address.
KEYED_SECRET = re.compile(
    r"""(?ix) ((?:pwd|passwd|password|accountkey|sharedaccesskey) (?:\s?=\s?|%3D))
        (?: \{(?:[^}]|\}\})*\}(?!\}) | '(?:[^'\\]|\\.)*' | "[^"]*" | [^;\s]+ )"""
)


def apply_defaults() -> None:
    """Turn off the tools' telemetry and noise, unless the user has set otherwise. Call it before importing one."""
    for name, value in QUIET_DEFAULTS.items():
        os.environ.setdefault(name, value)
    # Prefect's state is in the workspace, so it needs no home folder.
    warnings.filterwarnings("ignore", "Failed to create the Prefect home directory")


def sqlite_path(path: Path) -> str:
    """A path within a SQLAlchemy address, where ? would end it and % would start an escape."""
    return str(path).replace("%", "%25").replace("?", "%3F")


def holds_credentials(address: str) -> bool:
    return bool(
        re.search(r"://[^/@:]*:.*@", address)
        or QUERY_SECRET.search(address)
        or KEYED_SECRET.search(address)
    )


def redact(text: str) -> str:
    """The text with every password, token and key replaced by ***."""
    for secret in sorted(_known_secrets(), key=len, reverse=True):
        text = text.replace(secret, "***")
    text = CREDENTIALS.sub("***@", text)
    text = QUERY_SECRET.sub(r"\1***", text)
    return KEYED_SECRET.sub(r"\1***", text)


def _known_secrets() -> set[str]:
    """The secrets in the environment. Knowing them lets `redact` find them however a tool quotes them."""
    secrets = {value for name, value in os.environ.items() if SECRET_NAME.search(name)}
    for value in os.environ.values():
        address = re.match(r"[\w+]+://[^/:@]*:(.+)@", value)
        if address:
            password = address[1]
            secrets |= {password, unquote(password)}
    return {secret for secret in secrets if len(secret) >= SHORTEST_SECRET}
