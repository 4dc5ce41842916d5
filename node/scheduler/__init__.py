"""APScheduler polling tasks and the job runner."""
