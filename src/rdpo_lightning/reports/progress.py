"""Progress on standard error: a bar in a terminal, and an occasional line anywhere else."""

import sys
from collections.abc import Iterable

from tqdm import tqdm

# A pass that ends sooner shows nothing in a terminal.
_BAR_DELAY_SECONDS = 1
# Outside a terminal, the interval between lines doubles from the first of these to the second.
_MIN_LINE_SECONDS, _MAX_LINE_SECONDS = 10, 600


class Progress(tqdm):
    """Counts up to `total`, and shows the elapsed time and the time left.

    Args:
        unit: What is counted, in the plural.
        initial: The count that an earlier run reached.
        leave: Whether the final state is shown after closing, however short the pass was.
    """

    mininterval: float
    leave: bool

    def __init__(
        self,
        iterable: Iterable[object] | None = None,
        *,
        desc: str,
        unit: str,
        total: int | None = None,
        initial: int = 0,
        disable: bool = False,
        leave: bool = False,
    ) -> None:
        self._is_terminal = sys.stderr.isatty()
        super().__init__(
            iterable,
            desc=desc,
            unit=unit,
            total=total,
            initial=initial,
            disable=disable,
            leave=leave,
            delay=_BAR_DELAY_SECONDS,
            mininterval=0.1 if self._is_terminal else _MIN_LINE_SECONDS,
            miniters=1,
            smoothing=0,
            dynamic_ncols=self._is_terminal,
        )

    def __str__(self) -> str:
        count, times = "{n_fmt}/{total_fmt} {unit}", "{elapsed} elapsed, {remaining} left"
        if not self.total:
            count, times = "{n_fmt} {unit}", "{elapsed} elapsed"
        elif self.n >= self.total:
            times = "{elapsed} elapsed"
        bar = " |{bar}|" if self._is_terminal and self.total and self.n < self.total else ""
        return self.format_meter(
            **self.format_dict | {"bar_format": f"{{desc}}: {count}, {times}{{postfix}}{bar}"}
        )

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self._is_terminal:
            return super().display(msg, pos)
        if msg is None and not self.disable:  # `close` disables it first, and prints the last line itself.
            print(self, file=self.fp, flush=True)
            self.mininterval = min(2 * self.mininterval, _MAX_LINE_SECONDS)
        return False

    def close(self) -> None:
        if self.disable:
            return
        leave, self.leave = self.leave, False
        super().close()
        if leave:
            self.write(str(self), self.fp)
