"""Keeps credentials out of everything that is written, and libraries from phoning home."""

import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from agem.errors import AgemError

# Concealed URLs live in the environment, so that flow runs in child processes can open them.
VAULT = "AGEM_CONCEALED_URLS"

_USERINFO = re.compile(r"(?<=://)(?:[^\s/:@]+:(?!\d+/)[^\s@]*|[^\s/@]+)@(?:[^\s/@]*@)*")
_SECRET_NAME = r"[\w.-]*(?:token|signature|credential|secret|password|key|auth)[\w.-]*|sig"
_SECRET_PARAMETER = re.compile(rf"(?<=[?&])({_SECRET_NAME})=([^&\s'\"]*)", re.IGNORECASE)

NO_STATISTICS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def disable_usage_statistics() -> None:
    os.environ.update(NO_STATISTICS)
    # OpenVINO and NNCF have no switch, but fall back to a silent stub when this import fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def without_credentials(text: str) -> str:
    if "://" not in text:
        return text
    return _SECRET_PARAMETER.sub(r"\1=hidden", _USERINFO.sub("", text))


def conceal(url: str) -> str:
    """The URL as it may be written down. `reveal` undoes this, here and in child processes."""
    public = without_credentials(url)
    if public != url:
        os.environ[VAULT] = json.dumps(_vault() | {public: url})
    return public


def reveal(url: str) -> str:
    return _vault().get(url, url)


def redact(text: str) -> str:
    """A message without credentials, whether it quotes them inside a URL or alone."""
    text = without_credentials(text)
    for url in _vault().values():
        secrets = [value for _, value in _SECRET_PARAMETER.findall(url)]
        secrets += [found.rstrip("@").split(":", 1)[-1] for found in _USERINFO.findall(url)]
        for secret in filter(None, secrets):
            text = text.replace(secret, "hidden").replace(unquote(secret), "hidden")
    return text


@contextmanager
def scrubbed() -> Iterator[None]:
    """Prefect logs whole tracebacks, and a library's exception may quote the URL that it was given."""
    try:
        yield
    except Exception as error:
        trace = "".join(traceback.format_exception(error))
        if redact(trace) == trace:
            raise
        failure = (
            error
            if isinstance(error, AgemError) and redact(str(error)) == str(error)
            else AgemError(redact(str(error)))
        )
        failure.__context__ = None
        raise failure from None


def _vault() -> dict[str, str]:
    return json.loads(os.environ.get(VAULT, "{}"))
