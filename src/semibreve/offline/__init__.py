"""Training on a machine that has neither Snakemake nor a network: packing a job, running it and merging its runs."""
