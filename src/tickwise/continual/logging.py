"""Loggers that can say each thing once."""

import logging


class _Once(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self.said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = (message := record.getMessage()) not in self.said
        self.said.add(message)
        return is_new


def getLogger(name: str, log_once: bool = False) -> logging.Logger:
    logger = logging.getLogger(name)
    if log_once and not any(isinstance(each, _Once) for each in logger.filters):
        logger.addFilter(_Once())
    return logger
