"""Talking to the Hugging Face Hub: the client, retries, and the repo that a run may write to."""

import hashlib
import importlib
import os
import re
import time
import unicodedata
from collections.abc import Callable
from typing import Any, TypeVar

from rl_utils.errors import UserError, import_extra, notice, one_line
from rl_utils.flags import RunArgs

_Result = TypeVar("_Result")

_RETRY_DELAYS = (1, 4, 15)  # seconds
_LONGEST_WAIT = 330  # seconds; the Hub counts requests in windows of five minutes
_LONGEST_REPO_NAME = 96
_TOO_MANY_REQUESTS = 429


def client() -> Any:
    """The `huggingface_hub` module."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # The client reads this when it is imported.
    hub = import_extra("huggingface_hub", "hub", "the Hugging Face Hub")
    for submodule in ("constants", "errors"):  # The package does not import these until it needs them itself.
        importlib.import_module(f"huggingface_hub.{submodule}")
    return hub


def writable_repo_id(args: RunArgs) -> str:
    """The repo that a run pushes to. Raises if there is no token, or it cannot write there."""
    hub = client()
    if not hub.get_token():
        raise UserError("--upload-model needs a Hugging Face token: run `hf auth login`, or set HF_TOKEN")
    user = request("check the Hugging Face token", hub.HfApi().whoami)
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError("--upload-model needs a Hugging Face token that can write, and this one only reads")

    organisations = [org["name"] for org in user.get("orgs", []) if org.get("roleInOrg") != "read"]
    writable = [user["name"], *organisations]
    owner = args.hf_entity or user["name"]
    if owner.lower() not in map(str.lower, writable):
        raise UserError(f"--hf-entity {owner}: this token can write only to {', '.join(writable)}")
    return f"{owner}/{repo_name(args.env_id, args.exp_name, args.seed)}"


def repo_name(env_id: str, exp_name: str, seed: int) -> str:
    """`{env_id}-{exp_name}-seed{seed}`, in the characters and the length that the Hub allows."""
    # An accented letter has two encodings, and macOS and Linux tend to use different ones.
    wanted = unicodedata.normalize("NFC", f"{env_id}-{exp_name}")
    suffix = f"-seed{seed}"
    if not wanted.isascii():
        # The Hub takes ASCII only. A digest stands for the letters that are dropped, so that names stay apart.
        digest = hashlib.sha256(wanted.encode(errors="surrogateescape")).hexdigest()
        suffix = f"-{digest[:8]}{suffix}"
    name = re.sub(r"[^A-Za-z0-9_.]+|\.{2,}", "-", wanted)
    name = re.sub("-+", "-", name)
    return name[: _LONGEST_REPO_NAME - len(suffix)].strip("-.") + suffix


def request(what: str, call: Callable[[], _Result]) -> _Result:
    """Make a call, and make it again after a transient error. `what` completes the sentence "cannot ..."."""
    delays = list(_RETRY_DELAYS)
    while True:
        try:
            return call()
        except UserError:
            raise
        except Exception as error:  # The client's HTTP library, and so its error types, differ between versions.
            wait = _requested_wait(error)
            if wait is not None and (wait > _LONGEST_WAIT or not delays):
                raise UserError(f"cannot {what}: the Hub limits our rate, so try again in {wait} s") from error
            offline = isinstance(error, client().errors.OfflineModeIsEnabled)
            if offline or not delays or not is_transient(error):
                raise UserError(f"cannot {what}: {one_line(error)}") from error
            delay = max(delays.pop(0), wait or 0)
            notice(f"the Hub answered with {_status(error) or type(error).__name__}; trying again in {delay} s")
            time.sleep(delay)


def is_transient(error: Exception) -> bool:
    """Whether the same call may succeed later: there was no connection, a timeout, a rate limit or a server error."""
    status = _status(error)
    if status is None:
        return type(error).__module__.startswith("http") or isinstance(error, ConnectionError)
    return status in (408, _TOO_MANY_REQUESTS) or status >= 500


def _status(error: Exception) -> int | None:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)


def _requested_wait(error: Any) -> int | None:
    """The seconds for which a rate limit asks us to wait, if the error is one and says so."""
    if _status(error) != _TOO_MANY_REQUESTS:
        return None
    headers = error.response.headers
    # The Hub sends `RateLimit: "api";r=0;t=55`, and the proxies in front of it `Retry-After: 55`.
    waits = re.findall(r"\bt\s*=\s*(\d+)", headers.get("RateLimit", ""))
    waits += re.findall(r"^\d+$", headers.get("Retry-After", ""))
    return max(map(int, waits), default=None)
