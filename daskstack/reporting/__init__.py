"""The HTML report of a fitted stack, and the progress views of running jobs."""
