"""A user's metric writer, as written for the release. Apart, so its process needs no torch."""

import json

import hvdtrain


class Witness(hvdtrain.Writer):
    """Appends all that it is shown to written.jsonl in the run folder."""

    def open(self, folder, run_id, config):
        self.file = (folder / "written.jsonl").open("a")
        self.note(event="open", run_id=run_id, config=config)

    def write(self, step, values):
        self.note(event="write", step=step, values=values)

    def close(self, status):
        self.note(event="close", status=status)
        self.file.close()

    def note(self, **entry):
        print(json.dumps(entry), file=self.file, flush=True)
