"""What a step does in its pod: it checks the user's parameters, and runs one command as a Ray job."""

import asyncio
import hashlib
import json
import shlex
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ray.job_submission import JobStatus, JobSubmissionClient

from dp_sweeps.spec import InputError, RunError
from dp_sweeps.spec.files import read_sweep
from dp_sweeps.tracking.registry import name_and_alias


def run_job(address: str, arguments: Sequence[str], files: Mapping[str, str] | None = None) -> dict[str, Any]:
    """What `dp-sweeps ARGUMENTS` returns on the cluster, in a folder that holds `files`. It prints the log.

    If the same job is already running, this follows that one. If this process is asked to end, so is the job.
    """
    client = JobSubmissionClient(address)
    files = files or {}
    command = shlex.join(["dp-sweeps", arguments[0], "--json", *arguments[1:]])
    mark = hashlib.sha256(json.dumps([command, files]).encode()).hexdigest()
    same = (job for job in client.list_jobs() if (job.metadata or {}).get("dp-sweeps") == mark)
    job = next((each.submission_id for each in same if not each.status.is_terminal()), None)
    if job is None:
        with TemporaryDirectory() as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            place = {"working_dir": folder} if files else {}
            # Ray stops a job by killing its shell's children, and would miss one that is just being forked.
            entry = f"exec {command}"
            job = client.submit_job(entrypoint=entry, runtime_env=place, metadata={"dp-sweeps": mark})
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        print(f"Following the Ray job {job}", flush=True)
        asyncio.run(_print_log(client, job))
    except (SystemExit, KeyboardInterrupt):
        client.stop_job(job)
        raise
    finally:
        signal.signal(signal.SIGTERM, earlier)
    ended = client.get_job_info(job)
    if ended.status != JobStatus.SUCCEEDED:
        code = "" if ended.driver_exit_code is None else f" with exit code {ended.driver_exit_code}"
        raise RunError(f"The Ray job {job} ({command}) is {ended.status}{code}. Its log is above.")
    # Ray joins stdout and stderr, so a library's output may follow the result.
    lines = client.get_job_logs(job).split("\n")
    return dict(json.loads(next(line for line in reversed(lines) if line.startswith('{"'))))


async def _print_log(client: JobSubmissionClient, job: str) -> None:
    async for text in client.tail_job_logs(job):
        print(text, end="", flush=True)


def spec_source(spec: str) -> tuple[str, dict[str, str]]:
    """The sweep's argument, and the files that its job needs. One word is a shipped spec; more are YAML."""
    return (spec.strip(), {}) if len(spec.split()) == 1 else ("spec.yaml", {"spec.yaml": spec})


def overrides(name: str, data: str) -> dict[str, str]:
    return {"name": json.dumps(name), "data": data}  # quoted, since `--set` reads YAML


def check(spec: str, name: str, data: str) -> None:
    if name_and_alias(name)[0] != name:
        raise InputError(f"`name` names the sweep and its law. It takes no alias or address: {name!r}.")
    if not data.startswith(("s3://", "/")):
        raise InputError(f"`data` must be an s3:// address or a path on a shared disk, not {data!r}.")
    source, files = spec_source(spec)
    with TemporaryDirectory() as folder:
        if files:
            source = f"{folder}/{source}"
            Path(source).write_text(spec, encoding="utf-8")
        read_sweep(source, overrides(name, data))
