"""Talking to the Hugging Face Hub: the client, retries, and the repo that a run may write to."""

import os
import re
import time
from collections.abc import Callable
from typing import Any

from rl_utils.errors import UserError, import_extra, notice, one_line
from rl_utils.flags import RunArgs

_RETRY_DELAYS = (1, 4, 15)  # seconds


def writable_repo_id(args: RunArgs) -> str:
    """The repo that a run pushes to. Raises if there is no token, or it cannot write there."""
    hub = client()
    if not hub.get_token():
        raise UserError("--upload-model needs a Hugging Face token: run `hf auth login`, or set HF_TOKEN")
    user = request("check the Hugging Face token", hub.HfApi().whoami)
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise UserError("--upload-model needs a Hugging Face token that can write, and this one only reads")
    writable = [user["name"], *(org["name"] for org in user.get("orgs", []) if org.get("roleInOrg") != "read")]
    owner = args.hf_entity or user["name"]
    if owner.lower() not in map(str.lower, writable):
        raise UserError(f"--hf-entity {owner}: this token can write only to {', '.join(writable)}")
    suffix = f"-seed{args.seed}"
    name = re.sub(r"[^A-Za-z0-9_.]+|\.{2,}", "-", f"{args.env_id}-{args.exp_name}")
    return f"{owner}/{re.sub('-+', '-', name)[: 96 - len(suffix)].strip('-.')}{suffix}"


def client() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read when the client is imported
    return import_extra("huggingface_hub", "hub", "the Hugging Face Hub")


def request(what: str, call: Callable[[], Any]) -> Any:
    """Make a call, again after an error that may pass: a lost connection, a rate limit or a 5xx."""
    for delay in (*_RETRY_DELAYS, None):
        try:
            return call()
        except UserError:
            raise
        except Exception as error:  # the client's HTTP library, and so its error types, differ between versions
            status = getattr(getattr(error, "response", None), "status_code", None)
            from_network = type(error).__module__.startswith("http") or isinstance(error, ConnectionError)
            passing = from_network if status is None else status in (408, 429) or status >= 500
            if delay is None or not passing:
                raise UserError(f"cannot {what}: {one_line(error)}") from error
            notice(f"the Hub answered with {status or type(error).__name__}; trying again in {delay} s")
            time.sleep(delay)
