"""One class per kind of target, with its encoding, loss, decoding and score. All estimators share them."""

from skctx.tasks import classification, language, regression, spans, tagging  # noqa: F401 - they fill TASKS
from skctx.tasks.base import TASKS, Task, load_task, store_task

__all__ = ["TASKS", "Task", "load_task", "store_task"]
