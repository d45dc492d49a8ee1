"""A threaded `map`, so that images are ready before the GPU needs them.

Decoding and resizing release the GIL. Unlike processes, threads need no startup time, shared memory
or `__main__` guard, and a signal cannot terminate them.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from dab_tools.utils.device import DeviceConfig


def prefetch[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], device_config: DeviceConfig
) -> Generator[Result, None, None]:
    """Yield `function(job)` in order, with each worker one job ahead of the consumer."""
    workers = device_config.workers
    if not workers:
        yield from map(function, jobs)
        return

    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers, initializer=device_config.set_current_device) as executor:
        for job in jobs:
            pending.append(executor.submit(function, job))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
