"""Runs groups of jobs so that a failure affects only the jobs that depend on it."""

import logging
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from changebridge.errors import InputError
from changebridge.utils.executors import Executor, map_sequentially
from changebridge_flows.validation import JobError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A named, picklable call, and the names of the jobs that must succeed before it."""

    name: str
    function: Callable[[], object]
    dependencies: tuple[str, ...] = ()


def _run_job(job: Job) -> JobError | None:
    """Return any error instead of raising it, which would cancel the executor's other jobs."""
    try:
        job.function()
    except InputError as error:
        return JobError(str(error))
    except Exception as error:
        job_error = JobError(f"{type(error).__name__}: {' '.join(str(error).split())}")
        # Unlike `__traceback__`, a note survives pickling on a worker.
        job_error.add_note(traceback.format_exc())
        return job_error
    return None


@dataclass
class JobTracker:
    """The failures so far.

    Attributes:
        failed_names: The jobs that failed, or were skipped because a dependency failed.
        errors: The lines of each failure's message, prefixed with the job's name. A skipped job has none.
    """

    failed_names: set[str] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)

    def run_jobs(self, jobs: Sequence[Job], description: str, executor: Executor = map_sequentially) -> None:
        """Run `jobs`, which do not depend on each other. Log the traceback of each unexpected exception."""
        self.failed_names |= {job.name for job in jobs if self.failed_names.intersection(job.dependencies)}
        ready_jobs = [job for job in jobs if job.name not in self.failed_names]
        for job, error in zip(ready_jobs, executor(_run_job, ready_jobs, description), strict=True):
            if error is not None:
                logger.error("\n".join([f"{job.name}: failed", *getattr(error, "__notes__", ())]))
                self.failed_names.add(job.name)
                self.errors += [f"{job.name}: {line}" for line in str(error).splitlines()]
