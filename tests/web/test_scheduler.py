import threading
import warnings

import pytest
import torch

from firmflow.web.scheduler import Cancelled, Task, open_scheduler

LAYER = torch.nn.Identity()


def test_preview_suspends_full_restoration_and_cancellation_ends_it():
    layer_calls, has_started, task = [], threading.Event(), Task("image")

    def call_layers_forever():
        while True:
            layer_calls.append(LAYER(0))
            has_started.set()

    def count_concurrent_calls():
        initial_count = len(layer_calls)
        threading.Event().wait(0.1)
        return len(layer_calls) - initial_count

    with open_scheduler() as scheduler:
        future = scheduler.submit_task(task, call_layers_forever)
        has_started.wait()
        assert scheduler.submit_task(Task("preview"), count_concurrent_calls).result() <= 1
        task.is_cancelled = True
        with pytest.raises(Cancelled):
            future.result(timeout=60)


def test_each_task_records_its_own_warnings():
    tasks = [Task("image"), Task("image")]
    with open_scheduler() as scheduler:
        for task in tasks:
            scheduler.submit_task(task, lambda: warnings.warn("text", stacklevel=1)).result()
    assert [task.warning_messages for task in tasks] == [["text"], ["text"]]
