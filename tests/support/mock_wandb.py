"""Points wandb at a mock of its server, and reads the workspace that is sent there."""

import os
import re
from contextlib import contextmanager

from loopback import serve
from open_rl.report.wandb.dashboard import build_workspace

KEY = "0123456789" * 4


@contextmanager
def as_wandb(mock, tmp_path, monkeypatch):
    """Sends wandb to the mock, logged in, with an empty home folder."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with serve(mock) as mock.url:
        monkeypatch.setenv("WANDB_BASE_URL", mock.url)
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_X_DISABLE_MACHINE_INFO", "true")  # Or it looks for a cloud.
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.chdir(tmp_path)  # `wandb sync` writes its logs here.
        yield mock
        mock.awake.set()


def sections_of(spec):
    return spec["section"]["panelBankConfig"]["sections"]


def patterns_of(plot):
    if plot.get("useMetricRegex"):
        return plot["metricRegex"].removeprefix("^(").removesuffix(")$").split("|")
    return [re.escape(name) for name in plot["metrics"]]


def workspace_patterns():
    """A regex for each metric in the spec that is sent to wandb, for `re.fullmatch`."""
    spec = build_workspace("e", "p", "n")._to_model().spec.model_dump(by_alias=True)
    shown = [panel["config"] for section in sections_of(spec) for panel in section["panels"]]
    return [pattern for plot in shown if "chartTitle" in plot for pattern in patterns_of(plot)]
