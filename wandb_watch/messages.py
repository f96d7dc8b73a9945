"""What the watcher tells its user, each thing once, and the guard that keeps failures from the job."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("wandb_watch")
_noted: set[Hashable] = set()


class WatchWarning(UserWarning):
    """Something that was asked for could not be measured, stored or published."""


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def some(names: Iterable[str], limit: int = 4) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


class Messages:
    """One watcher's voice. A topic is raised once; it defaults to the text."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self._raised: set[Hashable] = set()

    def say(self, text: str, topic: Hashable = None) -> None:
        """Tell the user something about how their model is measured."""
        if self._is_new(topic or text):
            logger.warning("wandb_watch: %s", printable(text))

    def note(self, text: str, topic: Hashable = None) -> None:
        """Like `say`, but once in the process, since every run of a sweep would say the same."""
        if self._is_new(topic or text) and text not in _noted:
            _noted.add(text)
            self.say(text, topic=(text,))

    def warn(self, text: str, topic: Hashable = None) -> None:
        """Tell the user that they are not getting something they asked for."""
        if not self._is_new(topic or text):
            return
        try:
            warnings.warn(f"wandb_watch: {printable(text)}", WatchWarning, stacklevel=2)
        except WatchWarning as promoted:  # `-W error` must not turn a warning into a lost job
            logger.warning("%s", promoted)

    def failed(self, what: str, error: Exception, topic: Hashable = None) -> None:
        """Report a failure of the watcher's own: one warning, with its traceback in the debug log."""
        if self.strict:
            raise error
        if (topic or what) not in self._raised:
            logger.debug("wandb_watch: could not %s", printable(what), exc_info=error)
        self.warn(f"could not {what} ({type(error).__name__}: {error}). Training goes on.", topic or what)

    @contextmanager
    def guard(self, what: str, topic: Hashable = None) -> Iterator[None]:
        """Report any error in the block as a failure to do `what`."""
        try:
            yield
        except Exception as error:
            self.failed(what, error, topic)

    def _is_new(self, topic: Hashable) -> bool:
        new = topic not in self._raised
        self._raised.add(topic)
        return new
