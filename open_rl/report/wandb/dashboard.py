"""A saved wandb workspace, with a section for each question and one for the rollout tables."""

import math
import re
from collections.abc import Iterator
from itertools import starmap
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as views
from pydantic import ValidationError
from wandb_workspaces.workspaces.internal import execute_graphql

from open_rl.errors import ConfigError
from open_rl.report.questions import QUESTIONS, pattern_of
from open_rl.report.wandb.tables import EVAL_TABLE, TRAIN_TABLE

_X_AXIS = "step"  # The library turns "Step" into wandb's own, which counts the calls that log.
# The library can fetch a view only by its URL.
_SAVED_VIEWS = """
query SavedViews($entity: String, $project: String) {
  project(entityName: $entity, name: $project) {
    allViews(viewType: "project-view") { edges { node { name displayName } } }
  }
}
"""
# An error may quote the request: an API key has 40 characters or more, and a URL a password.
_SECRET = re.compile(r"[\w-]{40,}|(?<=://)[^/\s]+(?=@)")


def build_workspace(entity: str, project: str, name: str) -> Any:
    """Needs no account."""
    tables = [panels.WeavePanelSummaryTable(table_name=key) for key in (TRAIN_TABLE, EVAL_TABLE)]
    sections = [_section(q, list(starmap(_plot, c.items())), 3) for q, c in QUESTIONS.items()]
    sections.append(_section("Rollouts", tables, 1))
    settings = views.WorkspaceSettings(x_axis=_X_AXIS)
    try:
        return views.Workspace(entity, project, name=name, sections=sections, settings=settings)
    except ValidationError:
        raise ConfigError(f"--name {name!r}: wandb takes no emoji or symbol such as +") from None


def describe(workspace: Any) -> Iterator[str]:
    for section in workspace.sections:
        yield section.name
        for panel in section.panels:
            if isinstance(panel, panels.LinePlot):
                yield f"  {panel.title}: {panel.metric_regex or ', '.join(panel.y)}"
            else:
                yield f"  Table: {panel.table_name}"


def _section(name: str, shown: list[Any], columns: int) -> Any:
    rows = math.ceil(len(shown) / columns)  # Any further panels would be on a second page.
    return views.Section(
        name=name,
        panels=shown,
        is_open=True,
        layout_settings=views.SectionLayoutSettings(columns=columns, rows=rows),
        panel_settings=views.SectionPanelSettings(x_axis=_X_AXIS),
    )


def _plot(title: str, metrics: list[str]) -> Any:
    if not any("*" in name for name in metrics):
        return panels.LinePlot(title=title, x=_X_AXIS, y=metrics)
    pattern = "|".join(map(pattern_of, metrics))
    return panels.LinePlot(title=title, x=_X_AXIS, metric_regex=f"^({pattern})$")


class Dashboard:
    """For a worker, where wandb has no terminal to prompt on and can be given up on."""

    def save(self, entity: str | None, project: str, name: str) -> tuple[str, bool]:
        """Returns the URL, and whether the view is new. It never changes one that exists."""
        try:
            return self._save(entity, project, name)
        except ConfigError:
            raise
        except Exception as error:  # The library has no type of its own for a refusal.
            raise ConfigError(f"wandb: {_SECRET.sub('***', str(error)):.500}") from None

    def _save(self, entity: str | None, project: str, name: str) -> tuple[str, bool]:
        api = wandb.Api()
        if not (entity := entity or api.settings["entity"] or api.default_entity):
            raise ConfigError("wandb: your account has no default entity; give --entity")
        workspace = build_workspace(entity, project, name)
        found = execute_graphql(api, _SAVED_VIEWS, {"entity": entity, "project": project})
        if not found.get("project"):
            raise ConfigError(
                f"wandb: there is no project {entity}/{project}, or you may not see it. The first "
                "run that logs to a project makes it; --project and --entity choose another"
            )
        for view in (edge["node"] for edge in found["project"]["allViews"]["edges"]):
            # The name of a saved view ends so. Users' personal workspaces are listed too.
            if view["displayName"] == name and view["name"].endswith("-v"):
                workspace._internal_name = view["name"]  # The library's way to an old view's URL.
                return workspace.url, False
        return workspace.save().url, True
