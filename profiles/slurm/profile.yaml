# Each job's memory, time and GPU come from its runs' recipe. Memory and time grow with each attempt, time up to 12 hours.
executor: slurm
jobs: 100
retries: 2
latency-wait: 60
# The most threads that a job requests.
cores: 4
# SIGTERM 60 s before the time limit lets a run save its checkpoint, and the next attempt resumes from it.
default-resources:
  slurm_extra: "'--signal=TERM@60'"
