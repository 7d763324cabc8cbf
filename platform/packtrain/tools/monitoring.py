"""Adding the shipped Grafana dashboard and alert rules to the set-up that Ray writes for its own."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import yaml

from packtrain.errors import InputError
from packtrain.recipe.paths import shipped_folder


def install(folder: str | None) -> dict[str, str]:
    """Install the dashboard and the alert rules, and return the paths that were written.

    `folder` is a Ray session's `metrics` folder, by default the newest session's.
    """
    session = Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp") / "ray" / "session_latest"
    root = Path(folder or os.environ.get("RAY_METRICS_OUTPUT_ROOT") or session / "metrics").absolute()
    config = root / "prometheus" / "prometheus.yml"
    rules = root / "prometheus" / "packtrain-alerts.yaml"
    boards = Path(os.environ.get("RAY_METRICS_GRAFANA_DASHBOARD_OUTPUT_DIR") or root / "grafana" / "dashboards")
    if not config.is_file():
        raise InputError(f"{config} is missing; run this on the head once Ray has started, or name its metrics folder")
    try:
        settings = yaml.safe_load(config.read_bytes())
        if not isinstance(settings, dict):
            raise yaml.YAMLError("it holds no keys")
        shutil.copyfile(shipped_folder() / "monitoring" / "alerts.yaml", rules)
        shutil.copyfile(shipped_folder() / "monitoring" / "grafana.json", boards / "packtrain.json")
        settings["rule_files"] = list(dict.fromkeys([*(settings.get("rule_files") or []), rules.name]))
        for job in settings.get("scrape_configs") or []:
            if job.get("job_name") == "ray" and (token := _token_file(config.parent)):
                job.setdefault("authorization", {"credentials_file": str(token)})
        config.write_text(yaml.safe_dump(settings, sort_keys=False))
    except (OSError, yaml.YAMLError, AttributeError, TypeError) as error:
        raise InputError(f"{config} and the files beside it cannot be changed: {error}") from None
    return {"prometheus": str(config), "rules": str(rules), "dashboard": str(boards / "packtrain.json")}


def _token_file(folder: Path) -> Path | None:
    """Return a file with the cluster's token for Prometheus, or None if there is no token.

    Ray's nodes want the token for their metrics, and Ray's own configuration sends none.
    """
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        file = folder / "packtrain-token"
        file.touch(0o600)
        file.write_text(token)
        return file
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token").absolute()
    return file if file.is_file() else None
