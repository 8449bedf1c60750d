rule image:
    """Build the container image, once."""
    output:
        touch(get_marker_path("image")),
    localrule: True
    shell:
        "{scheduler.host_command} image {wildcards.plan}"


rule fetch:
    """Download or generate a corpus."""
    output:
        touch(get_marker_path("fetch", "{job}")),
    priority: scheduler.preparation_priority
    localrule: True
    shell:
        "{scheduler.host_command} fetch {wildcards.plan} {wildcards.job}"


rule features:
    """Decode a dataset, and store its features."""
    input:
        scheduler.get_features_inputs,
    output:
        touch(get_marker_path("features", "{job}")),
    priority: scheduler.preparation_priority
    threads: 8
    resources:
        mem_mb=lambda wildcards, attempt: 4000 * attempt,
        runtime=lambda wildcards, attempt: 60 * attempt,
    params:
        command=scheduler.get_command,
    container:
        scheduler.get_image
    shell:
        "{params.command} features {wildcards.plan} {wildcards.job}"


rule splits:
    """Select the labelled clips for each budget, fold and seed."""
    input:
        scheduler.get_splits_inputs,
    output:
        touch(get_marker_path("splits", "{job}")),
    priority: scheduler.preparation_priority
    localrule: True
    shell:
        "{scheduler.host_command} splits {wildcards.plan} {wildcards.job}"
