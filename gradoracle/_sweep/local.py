"""Run tasks on processes of this machine."""

import queue
import threading
from collections.abc import Generator, Sequence

from gradoracle._sweep.plan import Finished, Settings, Task, batches
from gradoracle._sweep.worker import Worker


def run(settings: Settings, tasks: Sequence[Task], jobs: int) -> Generator[Finished]:
    """Yield tasks as they finish. Closing the generator ends the processes."""
    waiting = batches(tasks)[::-1]
    outbox: queue.SimpleQueue[Finished | Exception] = queue.SimpleQueue()

    def take() -> list[Task] | None:
        try:
            return waiting.pop()
        except IndexError:
            return None

    def serve(worker: Worker) -> None:
        try:
            while batch := take():
                for task in batch:
                    outbox.put(worker.run(task))
        except Exception as error:
            outbox.put(error)
        finally:
            worker.close()

    workers = [Worker(settings) for _ in range(min(jobs, len(waiting)))]
    try:
        for worker in workers:
            threading.Thread(target=serve, args=(worker,), daemon=True).start()
        for _ in tasks:
            if isinstance(finished := outbox.get(), Exception):
                raise finished
            yield finished
    finally:
        for worker in workers:
            worker.stop()
