"""Takes inputs through a program: one as a stream, several together as a pool."""

import contextlib
import functools
import itertools
import math
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from tickwise.cli import feeds, inputs, messages, outputs, plot
from tickwise.cli.formats.signal import Product, Signal, Write, numbered
from tickwise.errors import BadInput, Error
from tickwise.ir.model import leaves
from tickwise.runtime import ports
from tickwise.runtime.program import Program

_BLOCK_ELEMENTS = 1 << 16
_MOST_OPEN_INPUTS = 32
_MOST_PADDING = 1 << 17


@dataclass(frozen=True)
class Plan:
    """What is the same for every input."""

    program: Program
    fixed: Sequence[np.ndarray]
    seed: int | None
    prime: int  # frames of silence before each input, whose results are dropped
    files: Sequence[str | None]  # for each streamed input; None where a job brings its own
    reading: inputs.Reading
    destination: outputs.Destination
    encoding: str | None
    header: bool
    pad: bool
    plot: str | None
    protected: frozenset[str]  # the real paths of files that no result may replace

    @functools.cached_property
    def ratios(self) -> list[Fraction]:
        """Each output's frames per frame of a job's own input."""
        step = self.program._interface.machine
        return [Fraction(y.rows, step.inputs[self.files.index(None)].rows) for y in step.outputs]

    @functools.cached_property
    def block_frames(self) -> int:
        interface = self.program._interface
        pairs = zip(
            (*interface.streamed, *interface.model.outputs),
            (*[Fraction(1)] * len(self.files), *self.ratios),
            strict=True,
        )
        return max(1, _BLOCK_ELEMENTS // max(math.prod(p.frame) * ratio for p, ratio in pairs))


@dataclass
class Job:
    """One input, from opening it until its results are in place."""

    name: str
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    input: inputs.Input | None = None
    stream: int = -1  # its id in the pool
    frames: int = 0

    def open(self, reading: inputs.Reading) -> inputs.Input:
        with inputs.naming(self.name):
            self.input = self.input or inputs.open_input(self.name, reading, self.stack)
        return self.input

    def start(self, plan: Plan) -> Signal:
        """Returns its own signal, which has the name and the format that the results get."""
        self._plan, self._interface = plan, plan.program._interface
        self._own, rates = plan.files.index(None), self._interface.machine.input_rates
        self._feeds: list[feeds.Feed] = []
        signals, known = [], plan.program._sample_rate
        for name, port, rate in zip(plan.files, self._interface.streamed, rates, strict=True):
            job = self if name is None else Job(name, self.stack)
            channels = plan.reading.channels or (plan.reading.raw and math.prod(port.frame)) or None
            reading = replace(plan.reading, channels=channels)
            content = job.open(reading).content
            with inputs.naming(job.name):
                wanted = known and known * rate / rates[0]
                signals.append(signal := inputs.fitted(content, reading, port, wanted, job.name))
            known = known or (signal.rate and signal.rate * rates[0] / rate)
            blocks, empty = (
                signal.blocks(plan.block_frames),
                np.zeros((0, signal.channels), port.dtype),
            )
            self._feeds.append(feeds.Feed(job.name, rate, blocks, empty))
        self._signal, self._blocks = signals[self._own], self._padded()
        self._writers = list(self._open_outputs(self._signal))
        self._outlines = self.stack.enter_context(self._plotting(self._signal))
        return self._signal

    def _open_outputs(self, signal: Signal) -> Iterator[Write]:
        plan, results = self._plan, self._interface.model.outputs
        known = None if signal.rate is None else Fraction(str(signal.rate))
        rates = [known and known * ratio for ratio in plan.ratios]
        format = plan.destination.format or signal.format
        paths = plan.destination.paths(self.name, results, format)
        like_input = format == "raw" and plan.reading.raw in ("s16le", "s24le", "s32le")
        encoding = plan.encoding or (like_input and plan.reading.raw) or "f32le"
        for path, port, rate in zip(paths, results, rates, strict=True):
            if os.path.realpath(path) in plan.protected:
                raise Error(f"cannot write {outputs.shown(path)}: it is an input")
            warn = functools.partial(messages.warn, outputs.shown(path))
            product = Product(port, rate, encoding, plan.header, warn)
            yield self.stack.enter_context(outputs.writing(path, format, product))

    @contextlib.contextmanager
    def _plotting(self, signal: Signal) -> Iterator[list[plot.Outline]]:
        if (path := self._plan.plot) is None:
            yield []
            return
        rate = signal.rate or 1
        outlines = [plot.Outline(inputs.shown(self.name), signal.names, rate)]
        for port, ratio in zip(self._interface.model.outputs, self._plan.ratios, strict=True):
            names = numbered(math.prod(port.frame))
            outlines.append(plot.Outline(port.name, names, rate * float(ratio)))
        with outputs.replacing(path) as file:
            yield outlines
            plot.draw(file, path, outlines, "seconds" if signal.rate else "input frames")

    def next_chunks(self) -> list[np.ndarray] | None:
        """Checked, so that a wrong one is this input's failure and not the whole pool's."""
        every, limit = self._interface.streamed, self._interface.model.limit
        with inputs.naming(self.name):
            if (blocks := next(self._blocks, None)) is None:
                return None
            self.frames += len(blocks[self._own])
            if limit is not None and self.frames > (most := limit.total * self._rate):
                raise BadInput(f"the model takes at most {most:,} frames: {limit.cause}")
        for feed, port, block in zip(self._feeds, every, blocks, strict=True):
            with inputs.naming(feed.name):
                ports.check_values(port, block)
        for outline in self._outlines[:1]:
            outline.add(blocks[self._own])
        return [
            np.moveaxis(block.reshape(len(block), *port.frame), 0, port.time_axis or 0)
            for port, block in zip(every, blocks, strict=True)
        ]

    @property
    def _rate(self) -> int:
        return self._feeds[self._own].rate

    def _padded(self) -> Iterator[list[np.ndarray]]:
        """Then the zeros that `--pad` allows, if the model takes only some lengths."""
        yield from feeds.side_by_side(self._feeds, self._plan.pad)
        needs, units = self._interface.model.requirements, self.frames // self._rate
        if (unmet := next((need for need in needs if not need.holds(units)), None)) is None:
            return
        later = range(units, units + _MOST_PADDING)
        total = next((total for total in later if all(need.holds(total) for need in needs)), None)
        if total is None or not self._plan.pad:
            fix = (
                "" if total is None else f"; --pad adds {(total - units) * self._rate:,} of silence"
            )
            raise BadInput(
                f"it has {self.frames:,} frames, but {unmet.source} needs {unmet.need}{fix}"
            )
        yield [feed.take(total - units) for feed in self._feeds]

    def write(self, result: Any) -> None:
        results = zip(self._interface.model.outputs, leaves(result), strict=True)
        for index, (port, y) in enumerate(results):
            rows = np.moveaxis(ports.as_flavour(y, None), port.time_axis or 0, 0)
            rows = rows.reshape(len(rows), math.prod(port.frame))
            self._writers[index](rows)
            if self._outlines:
                self._outlines[1 + index].add(rows)

    def share_done(self) -> float | None:
        assert self.input is not None
        return self.frames / self._signal.frames if self._signal.frames else self.input.share_read()

    def abandon(self, error: BaseException) -> None:
        """Closes its files, and leaves what its results would have replaced."""
        with contextlib.suppress(Error, OSError):
            self.stack.__exit__(type(error), error, error.__traceback__)


class _Alone:
    """A stream with a pool's methods. It spares one input the build of a pool's code."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def open(self, *fixed: np.ndarray, seed: int | None) -> int:
        self._stream = self._program.stream(*fixed, seed=seed)
        return 0

    def push(self, ids: Sequence[int], *chunks: Sequence[np.ndarray]) -> list[Any]:
        return [self._stream.push(*each) for each in zip(*chunks, strict=True)]

    def reset(self, id: int) -> None:
        self._stream.reset()

    def close(self, id: int) -> Any:
        return self._stream.flush()


class _Runner:
    def __init__(self, plan: Plan, first: Job, others: Sequence[str], threads: int) -> None:
        self._plan, self._waiting = plan, itertools.chain([first], map(Job, others))
        self._pool = plan.program.pool(threads) if others else _Alone(plan.program)
        self.active: dict[int, Job] = {}
        self.ended = self.failed = 0
        self._orders: dict[frozenset[str], tuple[str, ...]] = {}

    @contextlib.contextmanager
    def _attempt(self, job: Job) -> Iterator[None]:
        """As with `cp`, one input's failure is reported and the others go on."""
        try:
            yield
        except Error as error:
            job.abandon(error)
            if job.stream in self.active:
                del self.active[job.stream]
                self._pool.reset(job.stream)
                self._pool.close(job.stream)
            self.ended, self.failed = self.ended + 1, self.failed + 1
            messages.complain(str(error))
        except BaseException as error:
            job.abandon(error)
            raise

    def _compare_columns(self, name: str, signal: Signal) -> None:
        first = self._orders.setdefault(frozenset(signal.names), signal.names)
        if first != signal.names:
            order = ",".join(first)
            messages.warn(name, f"its columns are in another order; pass --columns {order:.200}")

    def step(self) -> None:
        for job in itertools.islice(self._waiting, _MOST_OPEN_INPUTS - len(self.active)):
            with self._attempt(job):
                self._compare_columns(job.name, job.start(self._plan))
                job.stream = self._pool.open(*self._plan.fixed, seed=self._plan.seed)
                self.active[job.stream] = job
                if self._plan.prime:
                    (port,) = self._plan.program._interface.streamed
                    self._pool.push(
                        [job.stream], [np.zeros(port.shape(self._plan.prime), port.dtype)]
                    )
        chunks = {}
        for stream, job in list(self.active.items()):
            with self._attempt(job):
                if (chunk := job.next_chunks()) is not None:
                    chunks[stream] = chunk
                    continue
                del self.active[stream]
                job.write(self._pool.close(stream))
                job.stack.close()
                self.ended += 1
        results = (
            self._pool.push(list(chunks), *zip(*chunks.values(), strict=True)) if chunks else []
        )
        for stream, result in zip(chunks, results, strict=True):
            with self._attempt(job := self.active[stream]):
                job.write(result)


def _progress(shown: bool) -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    return Progress(
        *columns,
        TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
        disable=not shown,
    )


def run_all(plan: Plan, first: Job, others: Sequence[str], threads: int, quiet: bool) -> int:
    """Returns the number of inputs that failed. The first may be open already."""
    count, runner = 1 + len(others), _Runner(plan, first, others, threads)
    title = f"{count} inputs" if others else inputs.shown(first.name)
    shares_screen = plan.destination.path == "-" and sys.stdout.isatty()
    try:
        with _progress(sys.stderr.isatty() and not (quiet or shares_screen)) as progress:
            task = progress.add_task(title, total=None)
            while runner.ended < count:
                runner.step()
                shares = [job.share_done() for job in runner.active.values()]
                if shares == [None] and not others:
                    progress.update(task, description=f"{title}: {first.frames:,} frames")
                else:
                    done = runner.ended + sum(share or 0 for share in shares)
                    progress.update(task, total=count, completed=done)
    except BaseException as error:
        for job in runner.active.values():
            job.abandon(error)
        raise
    return runner.failed
