"""Reads the flags of `kvrelay run-batch`, most of which are `serve`'s and so need a model."""

import argparse
from typing import Any

from kvrelay.batch.flags import BatchOptions, RunningServerOptions
from kvrelay.cli.parser import CommandParser
from kvrelay.config.options import CommandConfig
from kvrelay.launch.private_cluster import FIXED_FIELDS

# These are flags of vLLM's run-batch, with what to do instead.
_REFUSED_FLAGS = {
    "--enable-metrics": "start `kvrelay serve`, which has /metrics, and name it with --url",
    "--output-tmp-dir": "set TMPDIR, which is where the input is staged",
}
_OWN_FIELDS = BatchOptions.field_names() | RunningServerOptions.field_names()


class BatchParser(CommandParser):
    def __init__(self, kind: type[CommandConfig], summary: str) -> None:
        super().__init__(kind, summary)
        self.usage = "%(prog)s -i FILE -o FILE [MODEL [flags of serve] | --url URL]"
        for flag in _REFUSED_FLAGS:
            self.add_argument(flag, dest=flag, nargs="?", const=True, help=argparse.SUPPRESS)
        for action in self._actions:
            if action.dest in FIXED_FIELDS - _OWN_FIELDS:
                action.help = argparse.SUPPRESS

    def _settle(self, given: dict[str, Any]) -> list[str]:
        for flag, advice in _REFUSED_FLAGS.items():
            if flag in given:
                self.error(f"{flag} is not supported: {advice}")
        if not ("input_file" in given and "output_file" in given):
            self.error("give the file of requests with -i, and the file for the results with -o")
        if given.get("model") == "":
            self.error("the model's name is empty")
        if "model" in given or len(given.get("served_model_name", [])) > 1:
            return self._settle_for_private_cluster(given)
        self._check_for_running_server(given)
        return []

    def _settle_for_private_cluster(self, given: dict[str, Any]) -> list[str]:
        if "url" in given:
            self.error(
                "give either a model, which starts a private cluster, or --url, which uses a "
                "running server. There, each line's body names the model"
            )
        notices = super()._settle(given)
        for name in sorted(FIXED_FIELDS & given.keys()):
            del given[name]
            notices.append(
                f"{self._kind.flag_name(name)} has no effect here: the batch's cluster is "
                "private, on loopback with free ports and a key of its own."
            )
        return notices

    def _check_for_running_server(self, given: dict[str, Any]) -> None:
        if len(given.get("api_key", [])) > 1:
            self.error("--api-key takes one key here. Name a model before it, or with --model")
        for name in given:
            if name not in _OWN_FIELDS:
                flag = name if name.startswith("-") else self._kind.flag_name(name)
                self.error(
                    f"{flag} is for a private cluster, so it needs --model. "
                    "A running server takes only --url and --api-key"
                )
