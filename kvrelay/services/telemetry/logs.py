"""A service's log on standard error, as text or as one JSON object a line."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime


class _JsonFormatter(logging.Formatter):
    """Formats a record as JSON, with any fields that it was given as extra={"fields": {...}}."""

    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(service: str, log_format: str) -> None:
    """Sets up logging for the process. `log_format` is "text" or "json"."""
    handler = logging.StreamHandler()
    if log_format == "json":
        handler.setFormatter(_JsonFormatter(service))
        logging.captureWarnings(True)
    else:
        handler.setFormatter(logging.Formatter(f"%(asctime)s {service} %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("kvrelay").setLevel(logging.INFO)


def fatal_log(cause: str, trace: BaseException | None = None) -> None:
    """Writes why the process ends, with the traceback of `trace` if that is given."""
    formatters = [handler.formatter for handler in logging.root.handlers]
    logs_json = any(isinstance(formatter, _JsonFormatter) for formatter in formatters)
    if logs_json:
        logging.root.critical("%s", cause, exc_info=trace)
        return
    if trace:
        traceback.print_exception(trace)
    print(f"kvrelay: {cause}", file=sys.stderr)
