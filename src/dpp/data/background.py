"""Running an iterator in a background thread."""

from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from threading import Condition, Event, Thread

_JOIN_TIMEOUT = 2.0  # seconds; a thread blocked on the network ends later, at its read timeout


def iterate_in_background[Item](
    produce: Callable[[Event], Generator[Item]],
    capacity: int,
    is_droppable: Callable[[Item], bool] = lambda item: False,
) -> Generator[Item]:
    """Yield the items of `produce(stop_event)`, which runs at most `capacity` items ahead.

    A droppable item that is still waiting is replaced by its successor. The producer's exception is
    raised after its items. Closing the generator sets `stop_event`.
    """
    items: deque[Item] = deque()
    errors: list[Exception] = []
    condition, stop_event = Condition(), Event()

    def stop() -> None:
        with condition:
            stop_event.set()
            condition.notify_all()

    def run_producer() -> None:
        try:
            with closing(produce(stop_event)) as producer:
                for item in producer:
                    with condition:
                        if items and is_droppable(items[-1]):
                            items.pop()
                        condition.wait_for(lambda: len(items) < capacity or stop_event.is_set())
                        if stop_event.is_set():
                            return
                        items.append(item)
                        condition.notify_all()
        except Exception as error:
            errors.append(error)
        finally:
            stop()

    thread = Thread(target=run_producer, name="dpp-decoder", daemon=True)
    thread.start()
    try:
        while True:
            with condition:
                condition.wait_for(lambda: items or stop_event.is_set())
                if not items:
                    break
                item = items.popleft()
                condition.notify_all()
            yield item
        if errors:
            raise errors[0]
    finally:
        stop()
        thread.join(_JOIN_TIMEOUT)
