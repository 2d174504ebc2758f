"""`status`: how far a sweep has got."""

import time
from typing import Annotated, TypedDict

from pydantic import PlainValidator

from dp_sweeps.commands.command import InWorkspace, Row, say, show_table
from dp_sweeps.commands.sweep_output import BANDS_NOTE
from dp_sweeps.options import Form, argument, path_or_result
from dp_sweeps.spec import InputError, show_duration, suggestion
from dp_sweeps.store.files import names_in
from dp_sweeps.store.workspace import STATUS_SECONDS, SweepStatus, Workspace

_SILENT_SECONDS = 12 * STATUS_SECONDS
_RESUME = "The same sweep command resumes it."
_ADVICE = {
    "silent": f"Its driver has died, or cannot write to the workspace. {_RESUME}",
    "interrupted": _RESUME,
    "failed": _RESUME,
}

SweepName = Annotated[str, PlainValidator(path_or_result(sweep="name")), Form("str | SweepResult", "SWEEP")]


class StatusResult(TypedDict):
    workspace: str
    sweeps: list[Row]


class StatusCommand(InWorkspace):
    """Show how far a sweep has got, from the workspace alone.

    A sweep's `state` is `running`, `finished`, `interrupted` or `failed`; or `silent`, if its driver was
    running and has written nothing for a minute.
    """

    positional = ("name",)

    name: SweepName | None = argument("SWEEP", "The sweep to show. Default: every sweep.", None)

    def run(self) -> StatusResult:
        home = self.home
        names = [each for each in names_in(home.root / "sweeps") if home.status(each).is_file()]
        if self.name is not None and self.name not in names:
            raise InputError(
                f"There is no sweep {self.name!r} in {home.root}.{suggestion(self.name, names)}", "name"
            )
        if not names:
            raise InputError(f"There is no sweep in {home.root}.")
        sweeps = [_status_of(home, each) for each in names if self.name in (None, each)]
        return {"workspace": str(home.root), "sweeps": sweeps}

    @staticmethod
    def show(result: StatusResult) -> None:
        for sweep in result["sweeps"]:
            left = f", about {show_duration(sweep['seconds_left'])} left" if sweep["seconds_left"] else ""
            ago = show_duration(sweep["seconds_ago"])
            say(f"Sweep {sweep['name']}: {sweep['state']} (as of {ago} ago)", style="bold")
            counts = ", ".join(f"{count:,} {kind}" for kind, count in sweep["ended"].items())
            say(
                f"  {sum(sweep['ended'].values()):,} of {sweep['runs']:,} runs have ended"
                f"{f' ({counts})' if counts else ''}; {sweep['fraction']:.0%} of its compute{left}"
            )
            if sweep["underway"]:
                show_table(
                    ["run under way", "step", "loss", "on"], [_row(each) for each in sweep["underway"]]
                )
            if any(" bands=" in run["run"] for run in sweep["underway"]):
                say(BANDS_NOTE, style="dim")
            for label, cause in sweep["failures"].items():
                say(f"  Failed: {label}: {cause.strip().splitlines()[-1]}", style="red")
            if sweep["note"]:
                say(f"  {sweep['note']}", style="yellow")
            if sweep["state"] in _ADVICE:
                say(f"  {_ADVICE[sweep['state']]}")


def _status_of(home: Workspace, name: str) -> Row:
    stored = SweepStatus.read(home, name)
    age = max(0.0, time.time() - stored.updated)
    state = "silent" if stored.state == "running" and age > _SILENT_SECONDS else stored.state
    return {
        "name": name,
        **stored.model_dump(mode="json"),
        "state": state,
        "seconds_ago": age,
        "seconds_left": stored.seconds_left if state == "running" else None,
    }


def _row(run: Row) -> list[str]:
    loss = "-" if run["loss"] is None else f"{run['loss']:.3f}"
    return [run["run"], f"{run['step']:,}/{run['steps']:,}", loss, ", ".join(dict.fromkeys(run["nodes"]))]
