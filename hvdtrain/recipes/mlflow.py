"""A writer for MLflow."""

import os
import re
import time
from pathlib import Path
from typing import Any

from hvdtrain import UsageError, Writer
from hvdtrain.recipes.extras import optional
from hvdtrain.recipes.tracking import as_path, shared_settings

_STATUSES = {"finished": "FINISHED", "paused": "KILLED", "failed": "FAILED"}


class MLflow(Writer):
    """`uri` defaults to MLflow's own choice. A resumed run goes on in the same MLflow run."""

    def __init__(self, uri: str | None = None, experiment: str = "hvdtrain") -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._library = optional("mlflow", "mlflow")
        self._experiment = experiment
        try:
            self._client = self._library.MlflowClient(uri)
        except (ImportError, self._library.MlflowException) as error:
            if getattr(error, "error_code", None) not in (None, "INVALID_PARAMETER_VALUE"):
                raise  # a database that is down may come back
            raise UsageError(
                "MLflow cannot use that tracking URI. Give it a server's, as in "
                "log.mlflow=http://localhost:5000. For a database, such as the default mlflow.db, "
                f"run: pip install sqlalchemy alembic\nMLflow says: {str(error).strip()}"
            ) from error

    def open(self, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        client = self._client
        known = client.get_experiment_by_name(self._experiment)
        experiment = known.experiment_id if known else client.create_experiment(self._experiment)
        if earlier := client.search_runs([experiment], f"tags.hvdtrain_run = '{run_id}'"):
            self._run = earlier[0].info.run_id
            client.update_run(self._run, "RUNNING")
            return
        tags = {"hvdtrain_run": run_id, "hvdtrain_folder": str(folder)}
        self._run = client.create_run(experiment, tags=tags, run_name=folder.name).info.run_id
        shown = shared_settings(config)
        settings = [self._library.entities.Param(_name(k), str(v)[:500]) for k, v in shown.items()]
        client.log_batch(self._run, params=settings)

    def write(self, step: int, values: dict[str, float]) -> None:
        metric, now = self._library.entities.Metric, int(time.time() * 1000)
        self._client.log_batch(
            self._run, [metric(_name(k), v, now, step) for k, v in values.items()]
        )

    # Artifacts are named by their step, so that one that comes again replaces the first.
    def write_text(self, step: int, name: str, text: str) -> None:
        self._client.log_text(self._run, text, f"texts/{as_path(name)}/step-{step:08d}.txt")

    def write_image(self, step: int, name: str, image: Any) -> None:
        self._client.log_image(self._run, image, f"images/{as_path(name)}/step-{step:08d}.png")

    def close(self, status: str) -> None:
        self._client.set_terminated(self._run, _STATUSES.get(status, "FAILED"))


def _name(key: str) -> str:
    return re.sub(r"[^\w./ -]", "_", key)
