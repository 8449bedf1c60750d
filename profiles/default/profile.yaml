# One failed run does not stop the others.
keep-going: true
# Jobs request similar resources, so the ILP scheduler would only add overhead.
scheduler: greedy
# Run keys determine what is up to date, not Snakemake's job metadata.
drop-metadata: true
max-jobs-per-timespan: 1000/1s
