"""A writer for Weights & Biases."""

import html
import json
import os
from pathlib import Path
from typing import Any

from hvdtrain import UsageError, Writer
from hvdtrain.config.targets import parameters
from hvdtrain.recipes.extras import optional
from hvdtrain.recipes.tracking import as_path, shared_settings
from hvdtrain.text import some

# The writer has a process of its own, so what W&B gathers by itself would not describe the job.
_SETTINGS = {
    "console": "off",
    "disable_git": True,
    "quiet": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandB(Writer):
    """All of a run's jobs write to one W&B run. `options`, such as `tags`, go to `wandb.init`.

    W&B drops a row whose own step does not rise, and cannot take one back. So charts use our
    `step` as their axis, and a step that comes again gets a second row, with a higher `job`.
    """

    def __init__(self, project: str | None = None, mode: str | None = None, **options: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._library = wandb = optional("wandb", "wandb")
        self._options = {"project": project, "mode": mode, **options}
        given = {"project": project, "mode": mode, **options.get("settings", {})}
        try:
            if unknown := options.keys() - parameters(wandb.init).keys():
                raise ValueError(f"wandb.init has no argument {some(sorted(unknown))}")
            settings = {key: value for key, value in given.items() if value is not None}
            self._options["settings"] = wandb.Settings(**_SETTINGS | settings)
            mode = wandb.setup(self._options["settings"]).settings.mode
            is_ready = mode in ("offline", "dryrun", "disabled")
            is_ready = is_ready or wandb.login(prompt=False, verify=False)
        except (ValueError, wandb.Error) as error:
            raise UsageError(f"Weights & Biases refuses its settings: {error}") from error
        if not is_ready:
            raise UsageError(
                "You are not logged in to Weights & Biases on rank 0's host. Run `wandb login` "
                "there, or set WANDB_API_KEY. To write to the run folder alone, set "
                "WANDB_MODE=offline."
            )

    def open(self, folder: Path, run_id: str, config: dict[str, Any]) -> None:
        self._job = json.loads((folder / "run.json").read_bytes()).get("job", 0)
        ours = {"id": run_id, "resume": "allow", "name": folder.name, "dir": str(folder)}
        self._run = run = self._library.init(**ours | self._options)
        run.config.update(shared_settings(config), allow_val_change=True)
        for name in ("step", "job"):
            run.define_metric(name, hidden=True)
        run.define_metric("*", step_metric="step")

    def write(self, step: int, values: dict[str, Any]) -> None:
        self._run.log({**values, "step": step, "job": self._job})

    def write_text(self, step: int, name: str, text: str) -> None:
        page = self._library.Html(f"<pre>{html.escape(text)}</pre>", False, data_is_not_path=True)
        self.write(step, {f"{as_path(name)}/text": page})

    def write_image(self, step: int, name: str, image: Any) -> None:
        self.write(step, {f"{as_path(name)}/image": self._library.Image(image, caption=name)})

    def close(self, status: str) -> None:
        self._run.summary["status"] = status
        self._run.finish(exit_code=int(status == "failed"))
        self._library.teardown()  # this process is killed, not left to exit
