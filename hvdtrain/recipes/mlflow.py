"""A metric writer for MLflow."""

import os
import re
import time
from pathlib import Path
from typing import Any

from hvdtrain import UsageError, Writer
from hvdtrain.config.schema import flatten
from hvdtrain.recipes.extras import optional

_STATUSES = {"finished": "FINISHED", "paused": "KILLED", "failed": "FAILED"}


class MLflow(Writer):
    """`uri` defaults to MLflow's own choice. A resumed run goes on in the same MLflow run."""

    def __init__(self, uri: str | None = None, experiment: str = "hvdtrain") -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._library = optional("mlflow", "mlflow")
        self._experiment = experiment
        try:
            self._client = self._library.MlflowClient(uri)
        except self._library.MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise  # a database that is down may come back
            raise UsageError(
                "This MLflow cannot use its store. Set the writer's uri to a server's, as in "
                "uri=http://localhost:5000. For a database, such as the default mlflow.db, run: "
                f"pip install sqlalchemy alembic\nMLflow says: {str(error).strip()}"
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
        # The environment and the writers' settings may hold credentials.
        shown = {
            k: v for k, v in flatten(config).items() if not k.startswith(("cluster.env", "log."))
        }
        settings = [self._library.entities.Param(_name(k), str(v)[:500]) for k, v in shown.items()]
        client.log_batch(self._run, params=settings)

    def write(self, step: int, values: dict[str, float]) -> None:
        metric, now = self._library.entities.Metric, int(time.time() * 1000)
        self._client.log_batch(
            self._run, [metric(_name(k), v, now, step) for k, v in values.items()]
        )

    def close(self, status: str) -> None:
        self._client.set_terminated(self._run, _STATUSES.get(status, "FAILED"))


def _name(key: str) -> str:
    return re.sub(r"[^\w./ -]", "_", key)
