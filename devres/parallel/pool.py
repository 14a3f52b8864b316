"""`Pool`: runs a module over a data set, on every device of one machine or of many."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Self

import torch
from torch import nn

from devres.parallel import pool_batches, pool_devices, pool_links
from devres.parallel.pool_crew import Crew, Run, Task
from devres.parallel.pool_devices import Device
from devres.parallel.pool_ranks import Follower, Leader, Ranks


class Pool:
    """Runs a module over many batches, with one long-lived thread and replica per device.

    Args:
        module: may live anywhere, and is neither moved nor changed.
        devices: by default every accelerator, else the CPU. A device may repeat.
        output_device: where the results arrive.
        distributed: under `torchrun`, or once the default process group exists, share the batches
            among all ranks. Each rank then takes its local device by default. In a script that is
            launched plainly it changes nothing.

    Example:
        >>> with Pool(torch.nn.Flatten(), ["cpu", "cpu"]) as pool:
        ...     [tuple(y.shape) for y in pool.map([torch.ones(1, 2, 3), torch.ones(4, 5, 6)])]
        [(1, 6), (4, 30)]
    """

    def __init__(
        self,
        module: nn.Module,
        devices: Iterable[Device] | None = None,
        *,
        output_device: Device = "cpu",
        distributed: bool = False,
    ) -> None:
        self._ranks: Ranks | None = None
        if distributed and pool_links.has_ranks():
            self._join_ranks(module, devices, output_device)
        else:
            self._configure(module, devices, output_device)
        self._crew = Crew(self._devices)
        # Without waiting: the collector may run on any thread, inside any lock.
        weakref.finalize(self, self._crew.close, wait=False).atexit = False

    @property
    def devices(self) -> list[torch.device]:
        """The device of each of this process's workers."""
        return list(self._devices)

    def map(self, batches: Iterable[Any], progress: bool | None = None) -> Iterator[Any]:
        """The module's result for each batch: lazily, in order and without gradients.

        The module's state, and the autocast and inference modes, are taken as they are now. A
        tuple or list is passed as arguments, a dict as keywords, anything else as it is. A batch
        that fails raises in its turn. With ranks, every rank must loop over the iterator: rank 0
        gets all the results, and the others none.

        Args:
            batches: any iterable, or a map-style Dataset. At most four per device are read ahead.
            progress: whether to show a bar. By default, if stderr is a terminal.
        """
        self._crew.require_usable()
        results = self._map(batches, progress)
        next(results)  # Up to here, so that dropping the iterator unread still cleans up.
        return results

    def close(self) -> None:
        """End the threads, after the batches that they are computing. Closing twice is harmless."""
        try:
            self._crew.close()
        finally:
            if self._ranks is not None:
                self._ranks.links.close()

    def __enter__(self) -> Self:
        self._crew.require_usable()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        names = [str(device) for device in self._devices]
        closed = ", closed" if self._crew.closed else ""
        return f"<Pool of {type(self._module).__name__} on {names}{closed}>"

    def __reduce__(self) -> Any:
        raise TypeError("A Pool holds threads and cannot be copied or pickled. Copy its module.")

    def _configure(
        self, module: nn.Module, devices: Iterable[Device] | None, output_device: Device
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"Pool runs a torch.nn.Module, not {type(module).__name__}. Wrap a function in a "
                "module whose forward calls it."
            )
        # Their replicas would scatter again, or start collectives from every thread.
        while isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            module = module.module
        self._module = module
        self._devices = pool_devices.resolve_all(devices)
        self._output_device = pool_devices.resolve(output_device, "output_device")

    def _join_ranks(
        self, module: nn.Module, devices: Iterable[Device] | None, output_device: Device
    ) -> None:
        group = pool_links.new_host_group()

        def configure() -> int:
            own = [pool_devices.local_device(group.rank())] if devices is None else devices
            self._configure(module, own, output_device)
            return len(self._devices)

        try:
            counts = pool_links.gather(group, configure)
        except BaseException:
            pool_links.end_group(group)
            raise
        if group.size() == 1:
            pool_links.end_group(group)
            return
        self._ranks = Ranks(pool_links.Links(group), counts)
        weakref.finalize(self, self._ranks.links.hang_up).atexit = False

    def _map(self, batches: Any, progress: bool | None) -> Generator[Any, None, None]:
        part = _Alone() if self._ranks is None else self._ranks.begin()
        run, watch = None, _CollectorWatch()
        try:
            pool_batches.require_batches(batches)
            pool_devices.require_copyable(self._module)
            run = Run(self._crew, self._module, self._output_device)
            part.start(run, self._module, batches)
            yield None
            self._require_usable(part)
            with (
                contextlib.closing(part.results(run, batches)) as results,
                _progress_bar(batches, False if isinstance(part, Follower) else progress) as bar,
            ):
                for result in results:
                    if bar is not None:
                        bar.update()
                    yield result
                    del result
                    self._require_usable(part)
        except GeneratorExit:
            raise
        except BaseException as error:
            part.end(error)
            raise
        finally:
            part.end(None)
            if run is not None:
                run.stop(wait=not (watch.is_collecting() or sys.is_finalizing()))

    def _require_usable(self, part: _Alone | Leader | Follower) -> None:
        self._crew.require_usable()
        if self._ranks is not None and self._ranks.current is not part:
            raise RuntimeError(
                "A later call of map has ended this one, since a distributed Pool runs one at a "
                "time. Read these results first, or use a second Pool."
            )


class _Alone:
    """The whole of one map, where there are no other ranks to share it with."""

    def start(self, run: Run, module: nn.Module, batches: Any) -> None:
        pass

    def results(self, run: Run, batches: Any) -> Generator[Any, None, None]:
        with contextlib.closing(self._submit_all(run, batches)) as tasks:
            yield from pool_batches.in_order(tasks, pool_batches.READ_AHEAD * len(run.replicas))

    def end(self, error: BaseException | None) -> None:
        pass

    def _submit_all(self, run: Run, batches: Any) -> Generator[Task, None, None]:
        with contextlib.closing(pool_batches.read_all(batches)) as source:
            for index, batch in enumerate(source):
                yield run.submit(index, batch)
                if not run.wants_more:
                    return


class _CollectorWatch:
    """Tells the generator that holds it whether the cycle collector is what is closing it.

    The collector runs inside any lock, perhaps one that a batch needs, so it must not wait for one.
    """

    def __init__(self) -> None:
        # The collector clears weak references before it runs finalizers.
        self._self = weakref.ref(self, lambda _: None)

    def is_collecting(self) -> bool:
        return self._self() is None


def _progress_bar(batches: Any, shown: bool | None) -> contextlib.AbstractContextManager[Any]:
    if shown is None:
        shown = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    if not shown:
        return contextlib.nullcontext()
    from tqdm.auto import tqdm  # Importing it takes longer than a short job.

    return tqdm(total=pool_batches.count_batches(batches), unit="batch")
