"""Keeping Snakemake's job log off the terminal. Its log file still receives every record."""

import logging
from typing import Any

from snakemake.logging import logger
from snakemake_interface_logger_plugins.common import LogEvent

TERMINAL_HANDLER_NAME = "DefaultStreamHandler"
PREAMBLE_EVENTS = {LogEvent.WORKFLOW_STARTED, LogEvent.RESOURCES_INFO, LogEvent.RUN_INFO}
# Every job prints its own error.
JOB_ERROR_PREFIXES = ("RuleException:\nCalledProcessError", "Exiting because a job execution failed")


class TerminalFilter(logging.Filter):
    """It passes everything in a dry run, and with `--verbose` or `--printshellcmds`."""

    def __init__(self, workflow: Any) -> None:
        super().__init__()
        self.workflow = workflow
        #: Before the first job, Snakemake's messages can be the command's output, as with `--list-rules`.
        self.has_started = False

    def install(self) -> None:
        for handler in logger.handlers:
            if handler.name == TERMINAL_HANDLER_NAME:
                handler.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        output_settings = self.workflow.output_settings
        if self.workflow.dryrun or output_settings.verbose or output_settings.printshellcmds:
            return True
        event = getattr(record, "event", None)
        if not self.has_started:
            return event not in PREAMBLE_EVENTS
        if event == LogEvent.JOB_ERROR:
            # For a cluster job, this names its log file.
            return not self.workflow.local_exec
        return record.levelno >= logging.WARNING and not record.getMessage().startswith(JOB_ERROR_PREFIXES)
