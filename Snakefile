"""Semibreve: `snakemake --cores all [--use-singularity] [--config suite=esc10]`."""

from semibreve.workflow.schedule import Scheduler, get_marker_path

scheduler = Scheduler(workflow, config)


include: "workflow/rules/prepare.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/board.smk"


scheduler.configure_partition("train")


rule all:
    input:
        scheduler.targets,
    default_target: True
    localrule: True


onstart:
    scheduler.handle_start()


onsuccess:
    scheduler.handle_success()


onerror:
    scheduler.handle_error()
