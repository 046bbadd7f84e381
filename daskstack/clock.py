"""The clock behind all time limits. Tests replace `now`."""

import time

now = time.monotonic
