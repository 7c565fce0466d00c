"""Builds and saves a wandb workspace, with a section for each question and one for rollouts."""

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

# The name must be in lower case. wandb-workspaces reads "Step" as wandb's own step, which counts
# the calls to `log`.
_X_AXIS = "step"
# wandb-workspaces can fetch a view only by its URL, so this query lists the views by name.
_SAVED_VIEWS = """
query SavedViews($entity: String, $project: String) {
  project(entityName: $entity, name: $project) {
    allViews(viewType: "project-view") { edges { node { name displayName } } }
  }
}
"""
# An error may quote the request. This matches an API key, which has at least 40 characters, and the
# credentials in a URL.
_SECRET = re.compile(r"[\w-]{40,}|(?<=://)[^/\s]+(?=@)")


def build_workspace(entity: str, project: str, name: str) -> Any:
    """Return the workspace without saving it, which needs no account."""
    tables = [panels.WeavePanelSummaryTable(table_name=key) for key in (TRAIN_TABLE, EVAL_TABLE)]
    sections = [_section(q, list(starmap(_plot, c.items())), 3) for q, c in QUESTIONS.items()]
    sections.append(_section("Rollouts", tables, 1))
    settings = views.WorkspaceSettings(x_axis=_X_AXIS)
    try:
        return views.Workspace(entity, project, name=name, sections=sections, settings=settings)
    except ValidationError:
        raise ConfigError(f"--name {name!r}: wandb takes no emoji or symbol such as +") from None


def describe(workspace: Any) -> Iterator[str]:
    """Yield one line for each section and each panel of the workspace."""
    for section in workspace.sections:
        yield section.name
        for panel in section.panels:
            if isinstance(panel, panels.LinePlot):
                yield f"  {panel.title}: {panel.metric_regex or ', '.join(panel.y)}"
            else:
                yield f"  Table: {panel.table_name}"


def _section(name: str, shown: list[Any], columns: int) -> Any:
    # With fewer rows, some panels would be on a second page.
    rows = math.ceil(len(shown) / columns)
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
    """Saves the workspace. It runs in a worker, where wandb cannot prompt and can be stopped."""

    def save(self, entity: str | None, project: str, name: str) -> tuple[str, bool]:
        """Return the workspace's URL and whether it is new. An existing one is never changed."""
        try:
            return self._save(entity, project, name)
        except ConfigError:
            raise
        # wandb-workspaces has no exception type of its own for a refusal.
        except Exception as error:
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
            # Personal workspaces are listed too. Only a saved view's name ends in "-v".
            if view["displayName"] == name and view["name"].endswith("-v"):
                # wandb-workspaces has no public way to get the URL of an existing view.
                workspace._internal_name = view["name"]
                return workspace.url, False
        return workspace.save().url, True
