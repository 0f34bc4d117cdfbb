"""`make gpu-check`: all that only a real GPU can show, in one command and one archive."""

TASKS = "gpu_check.tasks"
BATCHES = (1, 32, 256)
