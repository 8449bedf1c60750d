"""The Snakefile's support code: planning a suite into jobs, and running each job."""
